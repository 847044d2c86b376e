"""Programs from conda-forge, which only the slow tests need."""

import shutil
from pathlib import Path

from tools.steps import DevError, run


def create(prefix: Path, *arguments: str) -> None:
    """Makes a new environment with these packages."""
    if not shutil.which("micromamba"):
        raise DevError("the slow tests need micromamba on PATH")
    shutil.rmtree(prefix, ignore_errors=True)
    run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *arguments)
