"""What the daemon does only in a cluster."""

import asyncio
import atexit
import logging
from collections.abc import Mapping
from pathlib import Path

from ebpf_agent.agents import cgroups
from ebpf_agent.kernel import pins
from ebpf_agent.kubernetes.api import Object, connect
from ebpf_agent.kubernetes.gate import Gate
from ebpf_agent.kubernetes.pods import Pod
from ebpf_agent.kubernetes.reports import Reports

log = logging.getLogger(__name__)


async def serve(
    credentials: Path, node: str, daemon_set: str, gate: Gate, reports: Reports
) -> None:
    async with connect(credentials) as api, asyncio.TaskGroup() as group:
        group.create_task(reports.run(api))
        group.create_task(api.follow("/api/v1/pods", f"spec.nodeName={node}", Pod, gate.learn))
        if daemon_set:
            namespace, _, name = daemon_set.partition("/")
            path = f"/apis/apps/v1/namespaces/{namespace}/daemonsets"
            group.create_task(api.follow(path, f"metadata.name={name}", Object, _notice_uninstall))


def _notice_uninstall(daemon_sets: Mapping[str, Object], _: set[str]) -> None:
    """An update stops our pod just as an uninstall does. By then our rights may be gone too, but
    a watch that is already open has seen the DaemonSet go."""
    atexit.unregister(_unload)
    if all(each.metadata.deletion_timestamp for each in daemon_sets.values()):
        atexit.register(_unload)  # once the daemon has let go of the pins


def _unload() -> None:
    pins.remove()
    cgroups.thaw_all()
    log.info("unloaded, since the DaemonSet was deleted")
