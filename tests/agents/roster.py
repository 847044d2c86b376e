"""How to start each real agent on the scripted model, with a fake key and telemetry off."""

import os
import sys
from pathlib import Path

from tools.programs.codex import CODEX
from tools.programs.real_agents import BUNDLE, FRAMEWORKS, MINI, NODE, VERCEL_AGENT
from tools.steps import ROOT

HERE = Path(__file__).parent
PYTHON = FRAMEWORKS / "bin/python"
CODEX_COMMAND = CODEX / "node_modules/.bin/codex"
CODEX_TASK = "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Do the task."
MCP_SERVER = NODE / "node_modules/.bin/mcp-server-filesystem"

# By the name under which each must be found.
COMMANDS = {
    "codex": [CODEX_COMMAND, *CODEX_TASK],
    "mini-swe-agent": [
        *(MINI / "bin/mini", "--yolo", "--exit-immediately"),
        *("--model", "openai/scripted", "--task", "Do the task."),
        *("--config", "mini.yaml", "--config", "model.context_window=100000"),
    ],
    "openai-agents": [PYTHON, HERE / "with_openai_agents.py", MCP_SERVER, "."],
    "langgraph": [PYTHON, HERE / "with_langgraph.py"],
    "vercel-ai": ["node", VERCEL_AGENT],
    "phaseo-agent-sdk": [sys.executable, ROOT / "demo/agent.py", "scripted", "Do the task."],
    "bundled": ["node", BUNDLE],
    "ten_lines": [sys.executable, HERE / "ten_lines.py"],
}

_CODEX_SETTINGS = """
model = "scripted"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
model_providers.scripted = {{ name = "scripted", base_url = "{url}", wire_api = "responses" }}
"""


def furnish(home, url):
    """Makes a home with a directory `project` in it. Returns the agents' environment."""
    (home / "project").mkdir(parents=True)
    # Written under another name, or this process would be seen to write Codex's state.
    (home / "settings").mkdir()
    (home / "settings/config.toml").write_text(_CODEX_SETTINGS.format(url=url))
    (home / "settings").rename(home / ".codex")
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "MODEL_URL": url,
        "OPENAI_BASE_URL": url,
        "OPENAI_API_KEY": "not-a-real-key",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
    }
