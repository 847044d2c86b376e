"""Codex, which the slow tests run as an agent."""

from collections.abc import Sequence
from pathlib import Path

from tools import apt
from tools.steps import CACHE, once, run, say

CODEX = CACHE / "codex"
CODEX_PACKAGE = "@openai/codex@0.177.4"


def fetch(*, everything: bool) -> None:
    if everything:
        once(CODEX / "codex.stamp", CODEX_PACKAGE, lambda: npm_install(CODEX, [CODEX_PACKAGE]))


def npm_install(prefix: Path, packages: Sequence[str]) -> None:
    # A guest sees /usr, but no home directory. Some builds of nodejs include npm and conflict
    # with its package.
    if not any(Path(place, "bin/npm").exists() for place in ("/usr", "/usr/local")):
        apt.install(["npm"])
    say(f"Installing {', '.join(packages)}")
    options = ["--ignore-scripts", "--no-audit", "--no-fund"]
    run("npm", "install", "--prefix", prefix, *options, *packages)
