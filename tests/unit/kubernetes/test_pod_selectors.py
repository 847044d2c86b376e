import json
import os

import msgspec
import pytest

from ebpf_agent.agents.places import Place
from ebpf_agent.errors import InputError
from ebpf_agent.kubernetes import pods
from ebpf_agent.kubernetes.pods import Container, Pod
from ebpf_agent.policy import walker
from ebpf_agent.policy.compiler import compile_policy
from ebpf_agent.policy.loader import load

ID, OTHER = "ab" * 32, "cd" * 32
UID = "0f0e0d0c-1111-2222-3333-444455556666"
SLICE = UID.replace("-", "_")
POD = msgspec.convert(
    {
        "metadata": {"uid": UID, "name": "job", "namespace": "agents", "labels": {"app": "bot"}},
        "spec": {
            "serviceAccountName": "runner",
            "containers": [{"name": "main", "image": "example.com:5000/bot:1@sha256:00"}],
        },
        "status": {"containerStatuses": [{"name": "main", "containerID": f"cri-o://{ID}"}]},
    },
    Pod,
)


@pytest.fixture
def loaded(tmp_path):
    def make(*selectors, **more):
        agents = [{"id": f"s{index}", **each} for index, each in enumerate(selectors)]
        (tmp_path / "policy.yaml").write_text(json.dumps({"version": 1, "agents": agents, **more}))
        return load(tmp_path / "policy.yaml")

    return make


def chosen(policy, containers=POD.spec.containers):
    return [each.id for each in pods.assignments(policy.pod_selectors, POD, containers)]


@pytest.mark.parametrize(
    ("cgroup", "uid"),
    [
        (f"/kubepods/burstable/pod{UID}/{ID}", UID),
        (f"/kubepods.slice/kubepods-pod{SLICE}.slice/crio-{ID}.scope/container", UID),
        (
            f"/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{SLICE}.slice/cri-containerd-{ID}.scope",
            UID,
        ),
        (f"/docker/{OTHER}/kubepods/pod{UID}/{ID}", UID),  # a node that is itself a container
        (f"/kubepods/pod{UID}/{ID}/kubepods/pod{'9' * 32}/{OTHER}", UID),  # names of its own choice
        (f"/system.slice/docker-{ID}.scope", None),
        (f"/machine.slice/libpod-{ID}.scope/container", None),
        (f"/default/{ID}", None),
    ],
)
def test_a_cgroup_names_its_container_and_pod(cgroup, uid):
    assert Place.of(cgroup) == Place(ID, uid)


def test_other_cgroups_are_no_containers():
    assert [Place.of("/system.slice/ssh.service"), Place.of(f"/kubepods/pod{UID}")] == [None, None]


@pytest.mark.parametrize(
    ("match", "matches"),
    [
        ({"namespace": ["shop", "ag*"]}, True),
        ({"namespace": "agent"}, False),
        ({"namespace": "[a]gents"}, False),
        ({"namespace": "agents", "service_account": "runner"}, True),
        ({"namespace": "agents", "service_account": "default"}, False),
        ({"pod_labels": {"app": ["web", "bot"]}}, True),
        ({"pod_labels": {"app": "bot", "tier": "*"}}, False),
        ({"image": "example.com:5000/bot"}, True),
        ({"image": "example.com:5000/bot:1"}, True),
        ({"image": "*/bot@sha256:00"}, False),
        ({"image": "example.com"}, False),
        ({"container": "main"}, True),
        ({"container": "proxy"}, False),
    ],
)
def test_every_key_must_match(loaded, match, matches):
    assert chosen(loaded({"match": match})) == ["s0"] * matches


def test_except_leaves_a_container_out_of_its_own_selector_only(loaded):
    sidecars = [{"container": "proxy"}, {"image": "*/logs", "namespace": "agents"}]
    policy = loaded(
        {"match": {"namespace": "agents"}, "except": sidecars}, {"match": {"image": "*/logs"}}
    )
    proxy, logs = Container("proxy"), Container("logs", "example.com/logs:2")
    assert [chosen(policy, each) for each in ([proxy], [logs], POD.spec.containers)] == [
        [],
        ["s1"],
        ["s0"],
    ]
    assert chosen(policy, [proxy, *POD.spec.containers]) == ["s0"]  # in doubt, the stricter


def test_a_label_does_not_rename_what_a_namespace_was_given(loaded):
    matches = {"pod_labels": {"app": "bot"}}, {"image": "*"}, {"namespace": "agents"}
    assert chosen(loaded(*({"match": each} for each in matches))) == ["s2", "s1", "s0"]


@pytest.mark.parametrize(
    ("selector", "cause"),
    [
        (
            {"match": {"namespace": "a", "program": "/bin/sh"}},
            "'program' can't go with a pod's keys",
        ),
        ({"match": {"image": "a", "team": "blue"}}, "'team' can't go with a pod's keys"),
        ({"match": {"pod_labels": {}}}, "would take in every pod"),
        ({"match": {"user": 5}, "except": {"container": "a"}}, "except goes only with"),
        ({"match": {"namespace": "a"}, "except": {}}, "would leave out everything"),
        (
            {"match": {"namespace": "a"}, "except": {"pod_labels": {"a": "b"}}},
            "unknown key 'pod_labels'",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(loaded, selector, cause):
    with pytest.raises(InputError, match=cause):
        loaded(selector)


@pytest.mark.parametrize(
    ("file", "rule"),
    [
        ("/etc/keys/{}/token", "key"),
        ("/work/certs/{}/tls.key", "key"),
        ("/root/.aws/{}/credentials", "no-cloud-credentials"),
        ("/etc/keys/{}/ca.crt", None),
    ],
)
def test_a_rule_reaches_the_real_files_of_a_secrets_volume(loaded, file, rule):
    paths = ["/etc/keys/token", "${workspace}/certs/*.key"]
    rules = [{"id": "key", "file": {"path": paths}, "action": "deny"}]
    profiles = {"p": {"extends": "baseline", "rules": rules}}
    policy = loaded({"match": {"namespace": "a"}}, profiles=profiles)
    compiled = compile_policy(policy, {name: n for n, name in enumerate(policy.profiles)})
    target = file.format("..2027_01_02_03_04_05.678")
    decided = walker.check(compiled, "p", "read", target, (), workspace="/work").rule
    assert (decided and decided.id) == rule


def test_pods_cannot_be_ignored(loaded):
    with pytest.raises(InputError, match="register those pods with a selector"):
        loaded(ungoverned={"ignore": {"namespace": "a"}})


def test_a_container_is_known_by_its_status_a_sandbox_or_unknown():
    assert POD.containers(ID, 0) == list(POD.spec.containers)
    assert POD.containers(OTHER, os.getpid()) == []
    assert POD.containers(OTHER, 0) is None
