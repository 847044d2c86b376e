"""Agents and their look-alikes, for discovery to tell apart. codex.py fetches Codex."""

import sys
from functools import partial
from pathlib import Path

from tools.programs import codex
from tools.steps import CACHE, ROOT, once, run, say

AGENTS = CACHE / "agents"
MINI, FRAMEWORKS, NODE = AGENTS / "mini-swe-agent", AGENTS / "frameworks", AGENTS / "node"
BUNDLE = NODE / "bundled.cjs"
VERCEL_AGENT = NODE / "vercel.mjs"

_VENVS = {
    MINI: ["mini-swe-agent==2.4.6"],
    FRAMEWORKS: [
        "jedi==0.20.2",
        "langchain-core==1.9.8",
        "langchain-openai==1.8.11",
        "langgraph==1.3.6",
        "mcp==2.4.1",
        "openai==3.77.0",
        "openai-agents==0.30.0",
        "pytest==9.2.0",
    ],
}
_NODE_PACKAGES = [
    "@ai-sdk/openai@3.0.141",
    "@modelcontextprotocol/server-filesystem@2026.8.31",
    "ai@6.0.347",
    "esbuild@0.28.2",
    "zod@4.6.7",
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
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/python", "-m", "pip", "install", "--quiet", *requirements)


def _make_node_agents(source: str) -> None:
    codex.npm_install(NODE, _NODE_PACKAGES)
    VERCEL_AGENT.write_text(source)  # Node looks for packages beside the script
    options = ["--bundle", "--platform=node", "--log-level=error", f"--outfile={BUNDLE}"]
    run(NODE / "node_modules/.bin/esbuild", VERCEL_AGENT, *options)
