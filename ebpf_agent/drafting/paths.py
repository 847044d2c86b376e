"""From the paths that an agent used to the few patterns that a person would write for them."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from ebpf_agent.abi import MAX_PATH
from ebpf_agent.drafting import names, places
from ebpf_agent.drafting.places import MAX_DEPTH, WORKSPACE, Path
from ebpf_agent.policy import globs
from ebpf_agent.policy.inclusion import Atoms, Index, atoms

# A directory stands for its contents once this many of its entries, or patterns below it, are used.
MANY_ENTRIES = 5
MANY_PATTERNS = 12

_CGROUPS = "", "sys", "fs", "cgroup"  # whose names change with each session

_Tree = dict[str | None, "_Tree"]  # the key None marks a path that was itself used


class Generaliser:
    def __init__(self, shut: Iterable[globs.Glob]) -> None:
        """`shut` has the patterns of credentials, which no wildcard may take in."""
        self._shut = {glob.parts for glob in shut if not glob.floating}
        self.is_open = lru_cache(1 << 16)(self._is_open)
        self.shut_below = lru_cache(1 << 16)(self._shut_below)
        self._stable_directory = lru_cache(1 << 16)(self._stable)
        self.left_out: set[Path] = set()  # since no safe pattern matches them

    def patterns(self, paths: Iterable[Path], *, written: bool) -> set[Path]:
        tree: _Tree = {}
        for path in self.stable(paths, written=written):
            node = tree
            for name in path:
                node = node.setdefault(name, {})
            node[None] = {}
        return set(self._collapse((), tree, written))

    def secrets(self, paths: Iterable[Path], own: Patterns) -> set[Path]:
        """Name each of these files, unless the agent made it, or it is a library's code."""
        patterns: set[Path] = set()
        for path in paths:
            is_code = places.in_secret_tree(path) and places.software_tree(path)
            if is_code and "secrets" in path[len(is_code) :]:
                ends = self.stable([path[: path.index("secrets", len(is_code)) + 1]], written=False)
                patterns.update((*directory, "**") for directory in ends)
            else:
                is_made = own.match(path) and path[0] != WORKSPACE
                patterns.update(self.stable([path], written=is_made))
        return patterns

    def stable(self, paths: Iterable[Path], *, written: bool) -> Iterator[Path]:
        """Yield a pattern for each path that also fits the next run's name for it."""
        for path in paths:
            pattern = self._stable(path, written)
            if pattern and len("/".join(pattern).encode()) < MAX_PATH:
                yield pattern
            else:
                self.left_out.add(path)

    def _stable(self, path: Path, written: bool) -> Path | None:
        if len(path) == 1:
            return path
        if len(path) > MAX_DEPTH:
            return None
        directory, name = path[:-1], path[-1]
        start = self._stable_directory(directory, written)
        if start and written and directory[:-1] in places.TEMPORARY:
            start = *start, "**"
        is_secret = places.is_secret(name) or places.in_secret_tree(directory)
        if start and start[-1] == "**" and not is_secret:
            return start
        if directory[:4] == _CGROUPS and len(directory) > len(_CGROUPS) and not written:
            start = *_CGROUPS, "**"
        if not start:
            return None
        if not names.can_spell(name):
            return (
                (*start, names.widen(name)) if self.is_open(directory) and not is_secret else None
            )
        if is_secret or places.holds_secrets(path):
            return *start, name
        if written and directory in places.TEMPORARY:
            return *start, names.temporary(name)
        if written and name == "__pycache__":
            return *start, name, "**"
        return *start, self._varying(directory, name, written)

    def _varying(self, directory: Path, name: str, written: bool) -> str:
        if name.isdigit() and directory[1:2] in (("proc",), ("dev",)):
            return "*"
        is_open = self.is_open(directory)
        pattern = names.varying(name, written=written, keep_length=not is_open)
        if is_open or pattern == name:
            return pattern
        # Where strangers' files lie beside it, a name must start as no other does.
        return name if pattern[:4] != name[:4] or self._may_be_shut(directory, pattern) else pattern

    def _collapse(self, directory: Path, node: _Tree, written: bool) -> list[Path]:
        if "**" in node:
            return [(*directory, "**")]
        entries = [name for name in node if name is not None]
        patterns = [
            pattern
            for name in entries
            for pattern in self._collapse((*directory, name), node[name], written)
        ]
        is_busy = len(entries) >= MANY_ENTRIES or len(patterns) >= MANY_PATTERNS
        is_kernel = written and directory[1:2] == ("sys",)
        if is_busy and directory and self.is_open(directory) and not is_kernel:
            if any(len(pattern) > len(directory) + 1 for pattern in patterns):
                return [(*directory, "**")]
            patterns = [(*directory, "*")]
        return [directory, *patterns] if None in node else patterns

    def _is_open(self, directory: Path) -> bool:
        """Tell whether a wildcard may stand for all that is in a directory."""
        if directory[0] == WORKSPACE:
            return True
        return len(directory) < MAX_DEPTH and not (
            places.is_mixed(directory)
            or places.holds_secrets(directory)
            or self.shut_below(directory)
        )

    def _may_be_shut(self, directory: Path, pattern: str) -> bool:
        start = pattern.replace("?", "*").partition("*")[0].encode()
        firsts = (parts[0] for parts in self.shut_below(directory) if parts)
        return any(isinstance(first, str) or first.startswith(start) for first in firsts)

    def _shut_below(self, directory: Path) -> set[globs.Parts]:
        """Return what is left of the patterns of credentials below a directory."""
        if len(directory) == 1:
            return self.shut_below(("", "root")) if directory == ("~",) else self._shut
        name = directory[-1].encode(errors="surrogateescape")
        return {
            rest for parts in self.shut_below(directory[:-1]) for rest in globs.descend(parts, name)
        }


class Patterns:
    """Tells whether any of some patterns matches a path."""

    def __init__(self, patterns: Iterable[Path]) -> None:
        self._by_prefix: dict[Path, set[globs.Parts]] = {}
        for pattern in patterns:
            literal, rest = globs.literal_prefix(globs.parse(spell(pattern)).parts)
            self._by_prefix.setdefault(pattern[: len(literal) + 1], set()).add(rest)

    def match(self, path: Path) -> bool:
        for depth in range(1, len(path) + 1):
            if rests := self._by_prefix.get(path[:depth]):
                if ("**",) in rests:
                    return True
                for name in path[depth:]:
                    encoded = name.encode(errors="surrogateescape")
                    rests = {left for rest in rests for left in globs.descend(rest, encoded)}
                if any(map(globs.is_matched, rests)):
                    return True
        return False


def fewest(patterns: set[Path], beside: Iterable[Path] = ()) -> list[str]:
    """Spell out and sort the patterns, but for those that another takes in."""
    others = set(map(spell, beside))
    kept = {*map(spell, patterns), *others}
    index: Index[str] = Index()
    for text in kept:
        if "*" in text or "?" in text:
            index.add(_atoms(text), text)
    for text in sorted(kept - others):
        if any(wider != text and wider in kept for wider in index.including(_atoms(text))):
            kept.remove(text)
    return sorted(kept - others)


def spell(pattern: Path) -> str:
    return "/".join(pattern) or "/"


def _atoms(text: str) -> Atoms:
    base, parts = globs.parse(text)
    return atoms([base.value.encode(), *globs.path_pattern(parts)])
