import re
from pathlib import Path

import pytest

from ebpf_agent.deciders.files import decider_files
from ebpf_agent.errors import InputError
from ebpf_agent.policy import loader, schema
from ebpf_agent.policy.decider_schema import HUMAN, Tls
from ebpf_agent.policy.document import Document


def load(*lines):
    text = "version: 1\ndeciders:\n  gate:" + "".join(f"\n    {line}" for line in lines)
    return schema.validate(Document("p.yaml", text.encode())).deciders


@pytest.mark.parametrize(
    ("kind", "lines", "line", "cause"),
    [
        ("authzen", [], 4, "the kind authzen needs 'address'"),
        ("assembly", [], 4, "needs 'address'"),
        ("cedar", [], 4, "needs 'policy'"),
        ("command", [], 4, "needs 'command'"),
        ("human", ["cache: 1s"], 5, "'cache' does not go with the kind human, which takes timeout"),
        ("human", ["notify: example.com"], 5, "expected a URL"),
        ("agentguard", ["address: a:1", "batch: 2"], 6, "'batch' does not go with"),
        ("authzen", ["address: a:1", "entities: /e"], 6, "'entities' does not go with"),
        ("authzen", ["address: a:1", "batch: 101"], 6, "less than or equal to 100"),
        ("authzen", ["address: a:1", "on_error: allow"], 6, "one of flag, deny, human"),
        ("authzen", ["address: https://me:pw@example.com"], 5, "no user, query or fragment"),
        ("authzen", ["address: https://example.com:99999"], 5, "not a port"),
        ("authzen", ["address: http://example.com", "tls: {}"], 6, "write https://"),
        ("authzen", ["address: example.com:1", "token_file: /t"], 6, "unencrypted; add tls"),
        ("authzen", ["address: a:1", "tls: {key_file: /k}"], 6, "both cert_file and key_file"),
        ("agentguard", ["address: https://example.com:1/a"], 5, "a port and no path"),
        ("cedar", ["policy: ~/gate.cedar"], 5, "give its absolute path"),
        ("command", ["command: []"], 5, "empty list"),
    ],
)
def test_faults_are_named_with_their_line(kind, lines, line, cause):
    with pytest.raises(InputError, match=f"p.yaml:{line}: .*{re.escape(cause)}"):
        load(f"kind: {kind}", *lines)


def test_defaults_depend_on_the_kind():
    assert load("kind: human")["gate"].timeout == HUMAN.timeout == 300
    gate = load("kind: agentguard-http", "address: https://example.com/pdp/", "batch: 5")["gate"]
    assert (gate.timeout, gate.concurrency, gate.batch, gate.tls) == (2, 4, 5, Tls())
    assert gate.address == "https://example.com/pdp"


def test_a_relative_name_starts_beside_the_policy(tmp_path):
    file = tmp_path / "policy.yaml"
    file.write_text("{version: 1, deciders: {gate: {kind: cedar, policy: gate.cedar}}}")
    assert loader.load(file).deciders["gate"].policy == str(tmp_path / "gate.cedar")


def test_the_files_to_keep_from_agents():
    tls = "tls: {ca_file: /ca, cert_file: /cert, key_file: /key}"
    configs = {
        "a": load("kind: agentguard", "address: a:1", tls, "token_file: /t", "entities: /e"),
        "b": load("kind: cedar", "policy: /p", "entities: /e"),
        "c": load("kind: command", f"command: [/python, -I, '{__file__}', /tmp]"),
    }
    secret, read_only = decider_files({name: each["gate"] for name, each in configs.items()})
    assert list(map(str, secret)) == ["/t", "/key"]
    assert list(map(str, read_only)) == ["/e", "/ca", "/cert", "/p", "/python", __file__]


def test_the_documented_policies_are_valid():
    page = (Path(__file__).parents[2] / "docs/deciders.md").read_text()
    examples = re.findall(r"```yaml\n(version: 1.*?)```", page, re.DOTALL)
    assert examples
    for text in examples:
        assert schema.validate(Document("deciders.md", text.encode())).deciders
