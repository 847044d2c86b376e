"""Codex, which the slow tests run as an agent."""

from pathlib import Path

from tools import apt
from tools.steps import CACHE, once, run, say

CODEX = CACHE / "codex"
CODEX_PACKAGE = "@openai/codex@0.177.4"


def fetch(*, everything: bool) -> None:
    if not everything:
        return
    # A guest sees /usr, but no home directory. Some builds of nodejs include npm and conflict
    # with its package.
    if not any(Path(prefix, "bin/npm").exists() for prefix in ("/usr", "/usr/local")):
        apt.install(["npm"])
    once(CODEX / "codex.stamp", CODEX_PACKAGE, _install_codex)


def _install_codex() -> None:
    say(f"Installing {CODEX_PACKAGE}")
    options = ["--ignore-scripts", "--no-audit", "--no-fund"]
    run("npm", "install", "--prefix", CODEX, *options, CODEX_PACKAGE)
