"""Programs from npm's registry, which only the slow tests need."""

import shutil
from pathlib import Path

from tools.steps import DevError, output, run, say

NODE_VERSION = 26


def install(prefix: Path, *packages: str) -> None:
    # A guest sees /usr, but no home directory.
    node = shutil.which("node", path="/usr/local/bin:/usr/bin")
    if not node or int(output(node, "--version")[1:].partition(".")[0]) < NODE_VERSION:
        raise DevError(f"the slow tests need Node.js {NODE_VERSION} or later in /usr or /usr/local")
    say(f"Installing {', '.join(packages)}")
    options = ["--ignore-scripts", "--no-audit", "--no-fund"]
    run("npm", "install", "--prefix", prefix, *options, *packages)
