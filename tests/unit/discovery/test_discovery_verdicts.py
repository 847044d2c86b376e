"""From what a process does to its verdict, through the automata that the kernel walks."""

from ipaddress import ip_network

import pytest

from ebpf_agent.agents.discovery import signatures
from ebpf_agent.agents.discovery.abi import Sense, Sign
from ebpf_agent.agents.discovery.clues import Catalogue
from ebpf_agent.agents.discovery.trails import Sighting
from ebpf_agent.agents.discovery.verdicts import judge
from ebpf_agent.errors import InputError
from ebpf_agent.policy import globs
from ebpf_agent.policy.hosts import parse_endpoint

BUILT_IN = Catalogue(signatures.load())
SITE, MODULES = "/venv/lib/python3.11/site-packages", "/usr/lib/node_modules"


def verdict(program="/usr/bin/python3", script="", *, signs=0, catalogue=BUILT_IN, **facts):
    bits = int(signs) | catalogue.match_program(program) | catalogue.match_program(script)
    for key, sense in ("imports", Sense.IMPORT), ("reads", Sense.READ), ("writes", Sense.WRITE):
        bits |= catalogue.match_file(sense, facts.pop(key, ""))
    bits |= catalogue.match(Sense.VARIABLE, f"{facts.pop('marker', '')}=1".encode())
    found = judge(Sighting(1, bits=bits, program=program, script=script, **facts), catalogue)
    return found.state and (found.id, found.state)


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("claude-code", {"program": "/home/a/.local/share/claude/versions/2.1.7"}),
        ("claude-code", {"program": f"{MODULES}/@anthropic-ai/claude-agent-sdk-linux-x64/claude"}),
        ("codex", {"program": "/usr/local/bin/codex"}),
        ("opencode", {"program": f"{MODULES}/opencode-ai/bin/opencode.exe"}),
        ("gemini-cli", {"reads": f"{MODULES}/@google/gemini-cli/bundle/chunk-1.js"}),
        ("cursor", {"script": "/home/a/.local/share/cursor-agent/versions/1/index.js"}),
        ("copilot-cli", {"program": f"{MODULES}/@github/copilot-linux-x64/copilot"}),
        ("aider", {"imports": f"{SITE}/aider/__pycache__/main.cpython-311.pyc"}),
        ("goose", {"program": "/usr/bin/goose"}),
        ("openhands", {"reads": "/src/openhands/sdk/__init__.py"}),
        ("mini-swe-agent", {"reads": f"{SITE}/minisweagent/run/mini.py"}),
        ("openai-agents", {"reads": f"{SITE}/agents/run.py"}),
        ("langgraph", {"imports": "/var/task/langgraph/pregel/__pycache__/__init__.pypy3.pyc"}),
        ("langgraph", {"reads": f"{MODULES}/@langchain/langgraph/dist/index.js"}),
        ("pydantic-ai", {"reads": "/usr/lib/python3/dist-packages/pydantic_ai/agent.py"}),
        ("smolagents", {"reads": f"{SITE}/smolagents/agents.py"}),
        ("crewai", {"reads": f"{SITE}/crewai/crew.py"}),
        ("autogen", {"reads": f"{SITE}/autogen_agentchat/agents/__init__.py"}),
        ("mastra", {"script": "/app/.mastra/output/index.mjs"}),
        ("vercel-ai", {"reads": "/app/node_modules/.pnpm/ai@6/node_modules/ai/dist/index.mjs"}),
        ("agent-assembly", {"imports": f"{SITE}/agent_assembly/_core.abi3.so"}),
        ("atbash", {"reads": f"{MODULES}/@atbash/sdk/dist/index.js"}),
        ("agentguard", {"reads": f"{SITE}/agentguard/client.py"}),
        ("phaseo-agent-sdk", {"reads": f"{MODULES}/@ai-stats/agent-sdk/dist/index.js"}),
    ],
)
def test_an_agent_is_ungoverned_once_it_is_at_work(name, facts):
    assert verdict(**facts) is None
    assert verdict(**facts, signs=Sign.CONTACT) == (name, "ungoverned")


@pytest.mark.parametrize(
    "facts",
    [
        {"imports": f"{SITE}/openai/__pycache__/_client.cpython-311.pyc"},
        {"imports": f"{SITE}/langsmith/__pycache__/client.cpython-311.pyc"},
        {"reads": f"{SITE}/langgraph_sdk/client.py"},
        {"reads": f"{SITE}/phaseo/client.py"},
        {"reads": "/srv/app/agents/__init__.py"},
        {"reads": "/home/aider/chat.py"},
        {"reads": "/app/src/ai/index.js"},
        {"marker": "CURSOR_TRACE_ID"},
        {"marker": "AGENT"},
        {"shells": 2, "shells_since_contact": 1},
    ],
)
def test_a_caller_of_the_api_is_only_a_client(facts):
    assert verdict(script="/srv/chat/main.py", signs=Sign.CONTACT, **facts) == ("chat", "client")


def test_what_falls_short_of_certainty_is_suspected():
    graph = f"{SITE}/langgraph/__pycache__/types.cpython-311.pyc"
    assert verdict(imports=graph, shells=1) is None
    assert verdict(imports=graph, shells=1, signs=Sign.CONNECTED) == ("langgraph", "suspected")
    assert verdict("/w", marker="CRUSH", shells=2, signs=Sign.CONNECTED) is None
    assert verdict("/w", marker="CRUSH", signs=Sign.CONTACT) == ("crush", "suspected")
    traces = {"marker": "OPENCODE", "writes": "/h/.local/share/opencode/log/1", "shells": 1}
    assert verdict("/w", **traces) is None
    assert verdict("/w", **traces, signs=Sign.CONNECTED) == ("opencode", "suspected")
    assert verdict("/a b\x1b", signs=Sign.CONTACT, shells_since_contact=2) == ("a_b_", "suspected")


def test_an_ambiguous_name_needs_a_second_clue():
    assert verdict("/usr/bin/goose", shells=2, signs=Sign.CONNECTED | Sign.OLDER) is None
    assert verdict("/usr/bin/goose", shells=1, marker="GOOSE_TERMINAL") == ("goose", "ungoverned")


@pytest.mark.parametrize("id", ["", "a/b", "lead@root", "x" * 129, "a b"])
def test_a_claim_must_be_an_id(id):
    signs = Sign.CLAIM | Sign.FIRST_CLAIMANT
    assert verdict(signs=signs, claim="AA_AGENT_ID=lead") == ("lead", "suspected")
    assert verdict("/usr/bin/ls", signs=signs, claim="AA_AGENT_ID=lead") is None
    assert verdict(signs=signs, claim=f"AA_AGENT_ID={id}") is None


def test_hosts_and_endpoints():
    def is_model(name):
        return BUILT_IN.match(Sense.HOST, name.encode() + b"\0") == Sign.CONTACT

    assert all(map(is_model, ["us-east5-aiplatform.googleapis.com", "a.openai.azure.com"]))
    assert not any(map(is_model, ["storage.googleapis.com", "openai.com", "xapi.x.ai"]))
    catalogue = Catalogue(signatures.load(), map(parse_endpoint, ["llm.example.com:80", "[::1]:9"]))
    for peer, port in ("llm.example.com", 80), (ip_network("::1"), 9):
        assert catalogue.match_endpoint(peer, port) == Sign.CONTACT
        assert not catalogue.match_endpoint(peer, port + 1)
    assert catalogue.match_endpoint(ip_network("127.0.0.1"), 11434)


def test_a_file_adds_agents_and_extends_others(tmp_path):
    file = tmp_path / "more.yaml"
    text = "agents:\n  acme: {python: acme_bot, programs: /opt/acme/*}\n  codex: {commands: cx}\n"
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    catalogue = Catalogue(signatures.load([file]), earlier=BUILT_IN.numbers)
    assert BUILT_IN.numbers.items() < catalogue.numbers.items()
    at_work = {"signs": Sign.CONTACT, "catalogue": catalogue}
    both = {"reads": f"{SITE}/acme_bot/a.py", "imports": f"{SITE}/crewai/a.so"}
    assert verdict(**both, **at_work) == ("acme", "ungoverned")
    assert verdict("/bin/cx", **at_work) == verdict("/bin/codex", **at_work)
    known = signatures.known_programs([file])
    assert known["acme"] == ("/opt/acme/*",) and not {"goose", "mcp"} & known.keys()
    assert all(globs.parse(glob) for each in known.values() for glob in each)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("agents:\n  a: {programs: bot}", "more.yaml:2: 'bot' must start with"),
        ("agents:\n  a: {state: /home/a/.bot}", "more.yaml:2: .* like .config/bot"),
        ("agents:\n  a: {state: ../a}", "more.yaml:2: .* like .config/bot"),
        ("agents:\n  a: {marker: A}", "did you mean 'markers'"),
        ("llm_hosts: https://example.com", "is a URL"),
        (f"agents: {{a: {{markers: {[f'M{n}' for n in range(999)]}}}}}", "limit of 960 clues"),
        (None, "can't read the signatures"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, cause):
    if text:
        (tmp_path / "more.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        Catalogue(signatures.load([tmp_path / "more.yaml"]))
