"""Agents and their look-alikes, for discovery to tell apart. codex.py fetches Codex."""

import sys
from functools import partial
from pathlib import Path

from tools import npm
from tools.steps import CACHE, ROOT, once, run, say

AGENTS = CACHE / "agents"
MINI, FRAMEWORKS, NODE = AGENTS / "mini-swe-agent", AGENTS / "frameworks", AGENTS / "node"
BUNDLE = NODE / "bundled.cjs"
VERCEL_AGENT = NODE / "vercel.mjs"

_VENVS = {
    MINI: ["mini-swe-agent==3.1.0"],
    FRAMEWORKS: [
        "jedi==0.20.2",
        "langchain-core==1.9.9",
        "langchain-openai==1.8.11",
        "langgraph==1.3.7",
        "mcp==2.4.1",
        "openai==3.80.0",
        "openai-agents==0.30.0",
        "pytest==9.2.0",
    ],
}
_NODE_PACKAGES = [
    "@ai-sdk/openai@4.0.145",
    "@modelcontextprotocol/server-filesystem@2026.8.31",
    "ai@7.1.27",
    "esbuild@0.28.2",
    "zod@4.7.4",
]


def fetch(*, everything: bool) -> None:
    if not everything:
        return
    for venv, requirements in _VENVS.items():
        once(venv / f"{venv.name}.stamp", requirements, partial(_make_venv, venv, requirements))
    source = (ROOT / "tests/agents" / VERCEL_AGENT.name).read_text()
    once(NODE / "node-agents.stamp", (_NODE_PACKAGES, source), partial(_make_node_agents, source))


def _make_venv(venv: Path, requirements: list[str]) -> None:
    """pip compiles the bytecode, which would take a guest many minutes."""
    say(f"Installing {', '.join(requirements)}")
    run(sys.executable, "-m", "venv", "--clear", venv)
    run(venv / "bin/python", "-m", "pip", "install", "--quiet", *requirements)


def _make_node_agents(source: str) -> None:
    npm.install(NODE, *_NODE_PACKAGES)
    VERCEL_AGENT.write_text(source)  # Node looks for packages beside the script
    options = ["--bundle", "--platform=node", "--log-level=error", f"--outfile={BUNDLE}"]
    run(NODE / "node_modules/.bin/esbuild", VERCEL_AGENT, *options)
