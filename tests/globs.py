"""Random path patterns and paths, and an independent judge of which match.

Names come from a tiny alphabet, so that near misses are common.
"""

import random
import re
from pathlib import Path

from wcmatch import glob

_LETTERS = "aaabb.é日["


def random_pattern(rng: random.Random, root: Path | str) -> str:
    """Return a pattern below `root`, which may also be "**" or "${workspace}"."""
    parts = [_component(rng) for _ in range(rng.randint(1, 3))]
    return "/".join([str(root), *parts])


def random_paths(rng: random.Random, root: Path | str, count: int) -> list[str]:
    """Return paths below `root` that can all be files at once: none is another's directory."""
    files: set[Path] = set()
    directories: set[Path] = set()
    while len(files) < count:
        path = Path(root, *(_name(rng) for _ in range(rng.randint(1, 4))))
        if path not in directories and files.isdisjoint(path.parents):
            files.add(path)
            directories.update(path.parents)
    return sorted(map(str, files))


def matches(pattern: str, path: str) -> bool:
    flags = glob.GLOBSTAR | glob.DOTGLOB
    return glob.globmatch(path, _dialect(pattern.replace("[", r"\[")), flags=flags)


def _dialect(pattern: str) -> list[str]:
    """To wcmatch, `dir/**` leaves out `dir`, and `**` within a name is only `*`."""
    if within := re.search(r"(?<=[^/])\*\*|\*\*(?=[^/])", pattern):
        head, tail = pattern[: within.start()], pattern[within.end() :]
        return _dialect(f"{head}*{tail}") + _dialect(f"{head}*/**/*{tail}")
    shorter = _dialect(pattern.removesuffix("/**")) if pattern.endswith("/**") else []
    return [f"/{pattern}" if pattern.startswith("*") else pattern, *shorter]


def _name(rng: random.Random) -> str:
    name = "".join(rng.choices(_LETTERS, k=rng.choice([1, 1, 2, 2, 3])))
    return "a" if name in (".", "..") else name


def _component(rng: random.Random) -> str:
    forms = [
        "N",
        "N",
        "N",
        "*",
        "**",
        "**",
        "?",
        "??",
        "N*",
        "*N",
        "N?",
        "?*N",
        "*N*",
        "N**",
        "**N",
    ]
    return rng.choice(forms).replace("N", _name(rng))
