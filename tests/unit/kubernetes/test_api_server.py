"""The manifests and the client against a real API server, under the shipped RBAC."""

import asyncio
import json
import time
import urllib.error
from contextlib import asynccontextmanager
from functools import partial

import pytest
import yaml

from ebpf_agent.agents.places import Place
from ebpf_agent.audit.event import Event
from ebpf_agent.kubernetes import cluster as in_cluster
from ebpf_agent.kubernetes import reports
from ebpf_agent.kubernetes.api import connect
from ebpf_agent.kubernetes.pods import Pod
from tests.cluster.control_plane import CHART, ControlPlane

pytestmark = pytest.mark.slow

MANIFEST = CHART.parent / "ebpf-agent.yaml"
PODS = "/api/v1/namespaces/agents/pods"
POINT = "decisionPoint.enabled=true,decisionPoint.cedar=text,decisionPoint.secretName=keys"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        cluster.wait()
        cluster.namespace("agents")
        yield cluster


@pytest.fixture
def token(cluster, monkeypatch):
    """Installs the plain manifest, and gives this process what the kubelet gives its pod."""
    cluster.tool("kubectl", "apply", "--warnings-as-errors", "-f", MANIFEST)
    token = cluster.tool(
        "kubectl", "create", "token", "-n=kube-system", "ebpf-agent"
    ).stdout.strip()
    (cluster.directory / "token").write_text(token)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    return token


def add_pod(cluster, name, node):
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "example.com/bot"}]}
    return cluster.create(PODS, {"metadata": {"name": name}, "spec": spec})["metadata"]["uid"]


async def until(condition):
    async with asyncio.timeout(90):
        while not (result := condition()):
            await asyncio.sleep(0.1)
    return result


@asynccontextmanager
async def running(cluster, chore):
    async with connect(cluster.directory) as api, asyncio.TaskGroup() as group:
        task = group.create_task(chore(api))
        yield
        task.cancel()


class Names(dict):
    """The labels of each pod that the client knows."""

    def learn(self, pods, _):
        self.clear()
        self.update({pod.metadata.name: pod.metadata.labels for pod in pods.values()})

    def follow(self, node, api):
        return api.follow("/api/v1/pods", f"spec.nodeName={node}", Pod, self.learn)


def test_the_plain_manifest_is_in_step_with_the_chart(cluster):
    rendered = cluster.tool("helm", "template", "ebpf-agent", CHART, "-n=kube-system").stdout
    remedy = "run: helm template ebpf-agent deploy/chart -n kube-system >deploy/ebpf-agent.yaml"
    assert MANIFEST.read_text() == rendered, remedy


def test_the_optional_parts_are_valid_and_the_decision_point_is_unprivileged(cluster):
    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    cluster.create("/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})
    options = "-n=strict", f"--set={POINT},metrics.dashboard=true"
    parts = "-s=templates/decision-point.yaml", "-s=templates/monitoring.yaml"
    file = cluster.directory / "optional.yaml"
    file.write_text(cluster.tool("helm", "template", CHART, *options, *parts).stdout)
    cluster.tool("kubectl", "apply", "--warnings-as-errors", "-f", file)
    stored = cluster.get("/api/v1/namespaces/strict/configmaps/ebpf-agent-dashboard")
    assert json.loads(stored["data"]["ebpf-agent.json"])["panels"]


def test_a_policy_reaches_the_configmap_as_it_was_written(cluster):
    policy = CHART.parents[1] / "examples/coding-agent.yaml"
    options = f"--set-file=policy={policy}", "-s=templates/policy.yaml"
    rendered = yaml.safe_load(cluster.tool("helm", "template", CHART, *options).stdout)
    assert rendered["data"] == {"policy.yaml": policy.read_text()}


@pytest.mark.parametrize(
    "request_line",
    [
        "GET /api/v1/secrets",
        "GET /api/v1/namespaces/kube-system/configmaps",
        "GET /api/v1/events",
        "GET /api/v1/nodes",
        f"DELETE {PODS}/any",
        f"GET {PODS}/any/log",
        "GET /apis/apps/v1/namespaces/kube-system/daemonsets",
        "DELETE /apis/apps/v1/namespaces/kube-system/daemonsets/ebpf-agent",
    ],
)
def test_the_daemon_may_do_nothing_else(cluster, token, request_line):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        cluster.call(*request_line.split(), token=token)


def test_it_follows_only_its_own_nodes_pods(cluster, token):
    async def story():
        add_pod(cluster, "before", "n1")
        async with running(cluster, partial((names := Names()).follow, "n1")):
            await until(lambda: "before" in names)
            add_pod(cluster, "elsewhere", "n2"), add_pod(cluster, "after", "n1")
            cluster.call("PATCH", f"{PODS}/after", {"metadata": {"labels": {"a": "b"}}})
            cluster.call("DELETE", f"{PODS}/before?gracePeriodSeconds=0")
            await until(lambda: names == {"after": {"a": "b"}})

    asyncio.run(story())


def test_it_rides_out_an_outage_and_keeps_what_it_knew(cluster, token, caplog):
    async def story():
        add_pod(cluster, "old", "n3")
        async with running(cluster, partial((names := Names()).follow, "n3")):
            await until(lambda: "old" in names)
            cluster.stop("kube-apiserver")
            await until(lambda: "will keep trying" in caplog.text)
            assert "old" in names
            cluster.start_server()
            cluster.wait()  # blocks the client, which so misses the next changes
            add_pod(cluster, "new", "n3")
            cluster.call("DELETE", f"{PODS}/old?gracePeriodSeconds=0")
            await until(lambda: names == {"new": {}})

    asyncio.run(story())


def test_an_expired_watch_leads_to_a_new_list(cluster, token, caplog):
    cluster.stop("kube-apiserver")  # the next one's cache starts at the present
    cluster.start_server()
    cluster.wait()
    names, versions = Names(), []

    def follow(api):
        def watch(path, selector, kind, version, real=api._watch):
            versions.append(version)
            return real(path, selector, kind, "1" if len(versions) == 1 else version)

        api._watch = watch
        return names.follow("n4", api)

    async def story():
        async with running(cluster, follow):
            await until(lambda: len(versions) == 2)
            add_pod(cluster, "since", "n4")
            await until(lambda: "since" in names)

    asyncio.run(story())
    assert not caplog.text


def test_violations_become_events_within_a_limit(cluster, token, monkeypatch):
    monkeypatch.setattr(reports, "_PAUSE", 0)
    uids = {name: add_pod(cluster, name, "n5") for name in ("noisy", "quiet")}

    def violation(pod, **fields):
        place = Place("ab" * 32, uids[pod], "n5", "agents", pod, "main")
        fields = {"op": "read", "verdict": "deny", "rule": "key", "target": "/key", **fields}
        return Event(time=time.time_ns(), node="n5", agent="bot", place=place, **fields)

    def shown(pod):
        path = f"/api/v1/namespaces/agents/events?fieldSelector=involvedObject.uid={uids[pod]}"
        return [each["message"] for each in cluster.get(path)["items"]]

    async def story():
        async with running(cluster, (reporter := reports.Reports()).run):
            reporter.hear([violation("noisy")] * 1000 + [violation("quiet", verdict="allow")])
            reporter.hear([violation("quiet", target="/\x1b[2J\udcff" + "x" * 5000)])
            [message] = await until(lambda: shown("quiet"))
            assert message.startswith(r"bot read /\x1b[2J\udcffxxx") and len(message) < 1024
            assert len(shown("noisy")) == reports.BURST
            monkeypatch.setattr(reports, "INTERVAL", 0.001)
            reporter.hear([violation("noisy")])
            await until(lambda: any("990 earlier ones" in each for each in shown("noisy")))

    asyncio.run(story())
    assert "AgentDenied" in cluster.tool("kubectl", "describe", "pod", "-n=agents", "quiet").stdout


def test_an_uninstall_is_told_from_an_update_though_it_takes_our_rights(
    cluster, token, monkeypatch
):
    class AtExit(list):
        register = list.append

        def unregister(self, _):
            self.clear()
            self.asked = True

    at_exit, gate = AtExit(), Names()
    monkeypatch.setattr(in_cluster, "atexit", at_exit)
    serve = partial(in_cluster.serve, cluster.directory, "n6", "kube-system/ebpf-agent", gate)

    async def story():
        at_exit.asked = False
        async with running(cluster, lambda _: serve(reports.Reports())):
            await until(lambda: at_exit.asked)
            at_exit.asked = False
            cluster.tool("kubectl", "rollout", "restart", "-n=kube-system", "ds/ebpf-agent")
            await until(lambda: at_exit.asked)
            assert not at_exit
            cluster.tool("kubectl", "delete", "-f", MANIFEST)
            await until(lambda: at_exit)

    asyncio.run(story())
