"""The chart and the image under a real kubelet. The tests are one story, and run in this order."""

import json
import os
import re
import socket
import urllib.request
from contextlib import suppress
from errno import EACCES
from pathlib import Path

import pytest
import yaml

from ebpf_agent.api import client
from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.kernel.pins import DIRECTORY as PINS
from tests.cluster.conftest import ADDRESS
from tests.cluster.control_plane import CHART, NODE, until
from tests.kernel.harness import Process, deny_file, make, read
from tools.programs.kubernetes_images import REPOSITORY

pytestmark = pytest.mark.slow

BUSYBOX = f"{REPOSITORY}/busybox:test"
SYSTEM = "/api/v1/namespaces/kube-system"
KEY = "/keys/token"  # of a Secret
POLICY = {
    "version": 1,
    "profiles": {
        "bot": {
            "extends": "baseline",
            "rules": [deny_file(KEY, "/srv/link/**", id="key")],
        }
    },
    "agents": [
        {
            "id": "bot",
            "profile": "bot",
            "match": {"namespace": "agents"},
            "except": {"container": "sidecar"},
        }
    ],
    "ungoverned": {"signatures": "signatures.yaml", "llm_endpoints": "127.0.0.1:4000"},
}
# It ends as soon as it can read the key.
TRIER = ["sh", "-c", f"until read name <{KEY}; do sleep 1; done"]
MODEL = "127.0.0.1", 4000
STRANGER = ["sh", "-c", "cp /bin/busybox /wget; exec /wget -qO- http://127.0.0.1:4000/"]
CEDAR = "permit (principal, action, resource);"


@pytest.fixture(scope="module")
def model():
    """It never answers."""
    with socket.create_server(MODEL) as server:
        server.settimeout(60)
        yield server


def install(cluster, policy, **more):
    values = {
        "image": {"tag": "test"},
        "policy": yaml.safe_dump(policy),
        "files": {"signatures.yaml": "agents: {acme: {programs: /wget}}"},
        "decisionPoint": {"enabled": True, "cedar": CEDAR, "secretName": "decisions"},
        **more,
    }
    (file := cluster.directory / "values.json").write_text(json.dumps(values))
    options = "-n=kube-system", f"-f={file}", "--disable-openapi-validation"
    cluster.tool("helm", "upgrade", "--install", "ebpf-agent", CHART, *options)


def ready_daemon(cluster):
    for pod in cluster.get(f"{SYSTEM}/pods")["items"]:
        for status in pod["status"].get("containerStatuses", ()):
            assert not status["restartCount"], status
            if status["ready"] and "deletionTimestamp" not in pod["metadata"]:
                return pod["metadata"]["name"]
    return None


def start(cluster, namespace, user, **commands):
    common = {"image": BUSYBOX, "volumeMounts": [{"name": "keys", "mountPath": "/keys"}]}
    containers = [{"name": name, "command": each, **common} for name, each in commands.items()]
    spec = {"nodeName": NODE, "hostNetwork": True, "restartPolicy": "Never"}
    spec |= {"automountServiceAccountToken": False, "containers": containers}
    spec |= {"securityContext": {"runAsUser": user}}
    spec |= {"volumes": [{"name": "keys", "secret": {"secretName": "keys"}}]}
    cluster.namespace(namespace)
    secret = {"metadata": {"name": "keys"}, "stringData": {"token": "fake\n"}}
    cluster.create(f"/api/v1/namespaces/{namespace}/secrets", secret)
    cluster.create(
        f"/api/v1/namespaces/{namespace}/pods", {"metadata": {"name": "job"}, "spec": spec}
    )


def outcomes(cluster, namespace):
    """Each container's exit status, or `running`, or `waiting`."""
    pod = cluster.get(f"/api/v1/namespaces/{namespace}/pods/job")
    states = {each["name"]: each["state"] for each in pod["status"].get("containerStatuses", ())}
    return {
        name: state["terminated"]["exitCode"] if "terminated" in state else next(iter(state))
        for name, state in states.items()
    }


def call(method, *arguments):
    with client.connect() as api:
        return getattr(api, method)(*arguments)


def events(**wanted):
    with client.connect() as api:
        found = [json.loads(line) for batch in api.events() for line in batch]
    return [each for each in found if wanted.items() <= each.items()]


def agent(container):
    return next((each for each in call("agents") if each.container == container), None)


def run_in(cluster, container, *command):
    options = "-n=agents", "job", f"-c={container}"
    return cluster.tool("kubectl", "exec", *options, "--", *command, check=False)


def test_the_daemon_becomes_ready(cluster):
    os.link(make("/srv/real/key"), "/srv/alias")
    Path("/srv/link").symlink_to("real")
    pem = (cluster.directory / "server.pem").read_text()
    keys = {"tls.crt": pem, "tls.key": pem, "ca.crt": cluster.ca.read_text(), "token": "t" * 32}
    cluster.create(f"{SYSTEM}/secrets", {"metadata": {"name": "decisions"}, "stringData": keys})
    install(cluster, POLICY)
    until(lambda: ready_daemon(cluster), 240)
    status = call("status")
    assert (status.enforcing, status.node) == (True, NODE)
    with urllib.request.urlopen(f"http://{ADDRESS}:9464/metrics") as metrics:
        assert b"ebpf_agent_enforcing 1.0" in metrics.read()


def test_only_an_agents_container_is_refused_and_from_its_first_instruction(cluster, model):
    start(cluster, "agents", 1000, first=["cat", KEY], sidecar=["cat", KEY], trier=TRIER)
    start(cluster, "shop", 0, first=["cat", KEY], stranger=STRANGER)

    def settled():
        both = outcomes(cluster, "agents"), outcomes(cluster, "shop")
        started = all(each and "waiting" not in each.values() for each in both)
        return (
            started and [v for each in both for v in each.values()].count("running") <= 2 and both
        )

    assert until(settled) == (
        {"first": 1, "sidecar": 0, "trier": "running"},
        {"first": 0, "stranger": "running"},
    )
    assert not events(op="gap")
    assert {each["rule"] for each in events(verdict="deny")} == {"key"}  # none of the runtime's


def test_events_and_ps_name_the_pod(cluster):
    [event] = events(verdict="deny", container="first")
    where = {"node": NODE, "namespace": "agents", "pod": "job", "image": BUSYBOX, "agent": "bot"}
    assert where.items() <= event.items()
    statuses = cluster.get("/api/v1/namespaces/agents/pods/job")["status"]["containerStatuses"]
    assert statuses[0]["containerID"] == f"containerd://{event['container_id']}"
    found = until(lambda: agent("stranger"))
    assert (found.id, found.state, found.namespace) == ("acme", "ungoverned", "shop")
    assert events(op="discovery", namespace="shop", pod="job", container="stranger")


def test_a_violation_shows_on_its_pod(cluster):
    def reported():
        found = cluster.get("/api/v1/namespaces/agents/events")["items"]
        return [each for each in found if each["reason"] == "AgentDenied"]

    event = until(reported)[0]
    assert event["involvedObject"]["name"] == "job"
    assert re.match("bot read /keys/.*/token: deny by rule key", event["message"])


def test_kubectl_exec_joins_the_containers_instance(cluster):
    done = run_in(cluster, "trier", "cat", KEY)
    assert (done.returncode, "Permission denied" in done.stderr) == (1, True), done.stderr
    assert events(verdict="deny", instance=agent("trier").instance, program="/bin/busybox")


def test_the_nodes_own_agents_are_judged_by_the_nodes_links(cluster):
    names = "/srv/real/key", "/srv/alias", "/etc/passwd"
    with Process(lambda: enrol("local", "bot"), lambda: list(map(read, names))) as process:
        process.step()
        assert process.step() == [EACCES, EACCES, 0]


def test_commands_work_in_the_daemons_pod(cluster):
    command = "ds/ebpf-agent", "--", "ebpf-agent", "ps"
    shown = cluster.tool("kubectl", "exec", "-n=kube-system", *command).stdout
    assert f"runs on {NODE} in pod agents/job, container trier ({BUSYBOX})" in shown


def test_a_container_can_be_frozen(cluster):
    trier = agent("trier")
    assert call("freeze", trier.instance).processes
    assert "ebpf-agent-frozen" in Path(f"/proc/{min(trier.pids)}/cgroup").read_text()
    call("thaw", trier.instance)


def test_a_rolling_update_leaves_no_gap_and_restarts_no_workload(cluster):
    old, instance = ready_daemon(cluster), agent("trier").instance
    install(cluster, POLICY, podAnnotations={"example.com/round": "2"})
    until(lambda: ready_daemon(cluster) not in (None, old), 180)
    assert outcomes(cluster, "agents")["trier"] == "running"
    assert agent("trier").instance == instance
    assert not events(op="gap")
    refusals = len(events(verdict="deny", container="trier"))
    until(lambda: len(events(verdict="deny", container="trier")) > refusals)


def test_a_new_configmap_is_loaded_and_adopts_a_running_pod(cluster):
    pod, pid = ready_daemon(cluster), call("status").pid
    shop = {
        "id": "clerk",
        "profile": "bot",
        "match": {"image": f"{REPOSITORY}/busybox", "namespace": "shop"},
    }
    policy = yaml.safe_dump(POLICY | {"agents": [*POLICY["agents"], shop]})
    cluster.call("PATCH", f"{SYSTEM}/configmaps/ebpf-agent", {"data": {"policy.yaml": policy}})
    # Any change to a pod has the kubelet refresh its volumes sooner.
    cluster.call("PATCH", f"{SYSTEM}/pods/{pod}", {"metadata": {"annotations": {"a": "b"}}})
    until(lambda: agent("stranger").id == "clerk")
    assert call("status").pid == pid
    assert "bot" in agent("stranger").profiles


def test_a_container_can_be_cut_off(cluster, model):
    with model.accept()[0] as connection:
        connection.settimeout(30)
        connection.recv(4096)
        call("quarantine", agent("stranger").id)
        with suppress(ConnectionResetError):
            assert not connection.recv(4096)


def test_the_decision_point_runs_unprivileged(cluster):
    """Its Deployment's pod, on the node's network since there is no other."""
    path = "/apis/apps/v1/namespaces/kube-system/deployments/ebpf-agent-decisions"
    spec = cluster.get(path)["spec"]["template"]["spec"] | {"hostNetwork": True, "nodeName": NODE}
    pod = {"metadata": {"name": "decisions"}, "spec": spec | {"serviceAccountName": "ebpf-agent"}}
    cluster.create(f"{SYSTEM}/pods", pod)

    def is_ready():
        status = cluster.get(f"{SYSTEM}/pods/decisions")["status"]
        return any(each["ready"] for each in status.get("containerStatuses", ()))

    until(is_ready)


def test_uninstalling_unloads(cluster):
    cluster.tool("helm", "uninstall", "ebpf-agent", "-n=kube-system")
    until(lambda: not PINS.exists(), 90)
    until(lambda: outcomes(cluster, "agents")["trier"] == 0)
