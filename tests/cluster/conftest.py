"""A whole one-node cluster, inside a guest of its own."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.cluster.control_plane import NODE, ControlPlane, until
from tools.programs.kubernetes import BIN, RUNTIME
from tools.programs.kubernetes_images import ARCHIVES, REPOSITORY

ADDRESS = "192.0.2.1"  # on loopback; the kubelet refuses 127.0.0.1
SOCKET = Path("/run/containerd/containerd.sock")
CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{REPOSITORY}/busybox:test"
disable_apparmor = true
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": ADDRESS,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "10Mi"},
}
CONTROLLERS = "daemonset", "garbagecollector", "root-ca-cert-publisher"


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if not os.environ.get("THROWAWAY_GUEST"):
        pytest.exit("the cluster tests change their host; run them with ./dev test", returncode=1)
    _prepare_node()
    with ControlPlane(tmp_path_factory.mktemp("cluster"), port=443) as cluster:
        cluster.start()
        env = {"PATH": f"{RUNTIME}/usr/bin:{RUNTIME}/usr/sbin:{os.environ['PATH']}"}
        (config := cluster.directory / "containerd.toml").write_text(CONTAINERD)
        cluster.spawn(RUNTIME / "usr/bin/containerd", f"--config={config}", env=env)
        until(SOCKET.exists)
        for archive in ARCHIVES.values():
            subprocess.run(["ctr", "-n=k8s.io", "images", "import", archive], env=env, check=True)
        cluster.wait()

        (config := cluster.directory / "kubelet.json").write_text(json.dumps(KUBELET))
        access = f"--kubeconfig={cluster.kubeconfig}"
        node = f"--node-ip={ADDRESS}", f"--hostname-override={NODE}"
        pem = cluster.directory / "server.pem"
        keys = f"--tls-cert-file={pem}", f"--tls-private-key-file={pem}"
        logs = "--minimum-container-ttl-duration=1h"  # keeps those of a container that crashed
        cluster.spawn(BIN / "kubelet", access, f"--config={config}", *node, *keys, logs, env=env)
        alone = access, "--leader-elect=false", "--secure-port=0"
        controllers = f"--controllers={','.join(CONTROLLERS)}", f"--root-ca-file={cluster.ca}"
        cluster.spawn(BIN / "kube-controller-manager", *alone, *controllers)
        cluster.spawn(BIN / "kube-scheduler", *alone)
        yield cluster


def _prepare_node():
    subprocess.run(["ip", "address", "add", f"{ADDRESS}/32", "dev", "lo"], check=True)
    subprocess.run(["mount", "-t", "bpf", "bpf", "/sys/fs/bpf"], check=True)  # as systemd does
    for place in "/var/lib/containerd", "/var/lib/kubelet", "/var/log":
        Path(place).mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", place], check=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failure comes with every log."""
    report = yield
    if report.failed and (cluster := item.funcargs.get("cluster")):
        report.sections += [(name, cluster.log(name)) for name in cluster.processes]
        for log in Path("/var/log/pods").glob("*/*/*.log"):
            report.sections.append((str(log), log.read_text()[-2000:]))
        events = cluster.get("/api/v1/events")["items"]
        lines = [f"{e['involvedObject']['name']}: {e.get('message')}" for e in events]
        report.sections.append(("events", "\n".join(lines)))
    return report
