"""The example profiles, and the JSON Schema that they name."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from ebpf_agent.errors import InputError
from ebpf_agent.policy import advice, json_schema

ROOT = Path(__file__).parents[3]
SCHEMA = ROOT / "docs/policy.schema.json"

# For each file, operations that go ahead (+) and that are refused (-). The workspace is /w.
CASES = {
    "watch": "+read /srv/a; +connect example.com:22; -read /root/.ssh/id_ed25519",
    "coding-agent": """
        +write /w/a.py; +write /tmp/x; +read /w/.env.example; +exec /usr/bin/git push origin main
        +connect llm.example.com:443; +connect 127.0.0.1:8000; +listen 127.0.0.1:8000
        -write /home/a/notes; -read /w/.env; -read /home/a/.aws/credentials; -exec /usr/bin/sudo
        -exec /usr/bin/git push -f; -exec /usr/bin/git push origin --force-with-lease
        -connect example.org:443; -listen 0.0.0.0:8000""",
    "ci-job": """
        +write /w/build/a; +read /w/.github/workflows/ci.yml; +connect packages.example.com:443
        -write /w/.github/workflows/ci.yml; -write /usr/local/bin/git; -connect 169.254.169.254:80
        -connect example.org:443; -connect /run/docker.sock; -read /opt/runner/.credentials""",
    "researcher": """
        +read /w/paper.pdf; +read /etc/hosts; +write /tmp/tmpab12cd34; +connect 192.0.2.1:443
        +lookup example.org; -write /w/paper.pdf; -read /home/a/mail; -read /w/.env
        -read /etc/shadow; -connect 10.0.0.1:443; -connect 169.254.169.254:80
        -connect 192.0.2.1:22; -listen 127.0.0.1:80""",
    "mcp-server": """
        +exec /opt/mcp/bin/server; +write /w/a; +read /opt/mcp/a.js; +connect api.example.com:443
        -exec /usr/bin/dash; -exec /w/a; -write /opt/mcp/lib/a.js; -read /home/a/mail
        -connect example.org:443; -connect 127.0.0.1:5432; -listen 127.0.0.1:80""",
}


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json_schema.text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda p: p.stem)
def test_example(policy, validator, path):
    loaded = policy(path.read_bytes())
    assert list(advice.warnings(loaded.policy)) == []
    document = yaml.safe_load(path.read_bytes())
    validator.validate(document)
    [profile] = document["profiles"]
    for case in re.split(r"[;\n]\s*", CASES[path.stem].strip()):
        verdict = loaded.check(*case[1:].split(), profile=profile, workspace="/w")
        assert verdict.refused == (case[0] == "-"), case


def test_the_published_schema_is_in_step_with_the_models():
    remedy = "run: ebpf-agent policy schema > docs/policy.schema.json"
    assert json.loads(SCHEMA.read_text()) == json.loads(json_schema.text()), remedy


def test_every_hint_is_for_a_key_that_exists():
    assert [key for key, hint in json_schema.HINTS.items() if hint not in json_schema.text()] == []


def test_the_schema_admits_the_manuals_policies(validator):
    pages = (page.read_text() for page in (ROOT / "docs").glob("*.md"))
    blocks = [b for page in pages for b in re.findall(r"```yaml\n(version: 1\n.*?)```", page, re.S)]
    assert len(blocks) >= 3
    for block in blocks:
        validator.validate(yaml.safe_load(block))


@pytest.mark.parametrize(
    ("profile", "is_valid"),
    [
        ("", True),
        ("{rules: , extends: baseline}", True),
        ("{rules: {id: 1, connect: {port: [22, '80']}, action: deny}}", True),
        ("{rule: []}", False),
        ("{mode: enforcing}", False),
        ("{record: }", False),
        ("{default: {exec: review}}", False),
        ("{rules: {id: a, action: deny}}", False),
        ("{rules: {id: a, file: {path: []}, action: deny}}", False),
        ("{rules: {id: a, file: {path: [[/a]]}, action: deny}}", False),
        ("{rules: {id: a, file: {path: /a}, exec: {args: b}, action: deny}}", False),
    ],
)
def test_the_schema_agrees_with_the_loader(policy, validator, profile, is_valid):
    text = f"version: 1\nprofiles:\n  p: {profile}\n"
    assert validator.is_valid(yaml.safe_load(text)) == is_valid
    if is_valid:
        policy(text)
    else:
        with pytest.raises(InputError):
            policy(text)
