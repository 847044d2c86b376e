"""Codex, which the slow tests run as an agent."""

from tools import npm
from tools.steps import CACHE, once

CODEX = CACHE / "codex"
CODEX_PACKAGE = "@openai/codex@0.182.0"


def fetch(*, everything: bool) -> None:
    if everything:
        once(CODEX / "codex.stamp", CODEX_PACKAGE, lambda: npm.install(CODEX, CODEX_PACKAGE))
