"""Tries all that the daemon needs of this host, without disturbing one that runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from ebpf_agent import abi
from ebpf_agent.errors import Error
from ebpf_agent.kernel import bcc, core, host
lazy from ebpf_agent.kernel.bcc import fitness, probes, sensor


class Finding(NamedTuple):
    name: str
    ok: bool
    detail: str


def examine(wanted: str = "auto") -> Iterator[Finding]:
    return _examine_bcc() if wanted == bcc.NAME else _examine_core(wanted)


def _examine_core(wanted: str) -> Iterator[Finding]:
    basics = [
        _finding("privileges", host.check_privileges),
        _finding("libbpf", host.check_library),
        _finding("kernel", host.check_kernel),
    ]
    yield from basics
    if not all(finding.ok for finding in basics):
        return
    try:
        kind, facts = host.survey(wanted)
    except Error as error:
        yield Finding("sensor", False, str(error))
        return
    yield Finding("sensor", True, kind)
    yield _finding("preemption", lambda: host.check_preemption(kind, facts))
    yield _finding("canary", lambda: _enforce(kind, facts))
    if not (facts.rename_lock and facts.mount_lock):
        yield Finding(
            "cache",
            True,
            "off, so repeated opens cost more: kernel addresses are hidden. "
            "Set kernel.kptr_restrict to 1 or less, and grant CAP_SYSLOG.",
        )


def _enforce(kind: str, facts: abi.Host) -> str:
    with core.load(kind, facts, pins=None) as trial:
        return f"denied, with all {trial.attach()} hooks attached"


def _examine_bcc() -> Iterator[Finding]:
    def observe() -> str:
        with ExitStack() as stack:
            sensor.prove(trial := probes.Probes(stack))
            return f"seen but not denied, with all {trial.hooks} hooks attached"

    basics = [
        _finding("privileges", host.check_privileges),
        _finding("bcc", fitness.check_library),
        _finding("kernel", fitness.check_kernel),
    ]
    yield from basics
    if all(finding.ok for finding in basics):
        yield Finding("sensor", True, "\n".join([bcc.TITLE, *bcc.LIMITS]))
        yield _finding("canary", observe)


def _finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, check())
    except Error as error:
        return Finding(name, False, str(error))
