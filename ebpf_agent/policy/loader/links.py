"""Finds protected files that have other hard links, which no pattern would recognise."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ebpf_agent.abi import Action, Op
from ebpf_agent.policy import globs
from ebpf_agent.policy.globs import Base, Names, Parts
from ebpf_agent.policy.loader.mounts import Mounts
from ebpf_agent.policy.loader.spellings import Speller
from ebpf_agent.policy.model import Rule

MAX_LINKS = 30_000  # the kernel's table holds two policies' worth during a reload


def find_links(
    rules: Iterable[Rule], speller: Speller, mounts: Mounts
) -> dict[tuple[int, int], list[bytes]]:
    patterns = {
        parts: rule.info
        for rule in rules
        if rule.seeks_links and (rule.info.action >= Action.ASK or rule.info.mark)
        if {Op.EXEC, Op.READ, Op.WRITE}.intersection(rule.ops)
        for glob in rule.paths
        if glob.base is not Base.WORKSPACE and not glob.floating
        for parts in speller.real(glob)
    }
    trees = defaultdict(set)
    blamed = {}
    for parts, info in patterns.items():
        prefix, rest = globs.literal_prefix(parts)
        trees[prefix].add(rest)
        blamed[prefix] = info
    names, found = defaultdict(set), 0
    for prefix, rests in trees.items():
        if (device := mounts.device(prefix)) is not None:
            for inode, path in _scan(prefix, rests, device, mounts, speller.root):
                names[device, inode].add(globs.join(path))
                if (found := found + 1) > MAX_LINKS:
                    raise blamed[prefix].error(
                        f"over the limit of {MAX_LINKS:,} protected files with other hard links"
                    )
    return {key: sorted(paths) for key, paths in names.items()}


def _scan(
    prefix: Names, patterns: set[Parts], device: int, mounts: Mounts, root: bytes
) -> Iterator[tuple[int, Names]]:
    """Visit only the entries that a pattern can still match."""
    stack = [(prefix, patterns)]
    while stack:
        path, rests = stack.pop()
        if path[:1] in ((b"proc",), (b"sys",)) or mounts.device(path) != device:
            continue
        with suppress(OSError):  # absent, or not ours to read
            entry = os.lstat(place := root + globs.join(path))
            if stat.S_ISDIR(entry.st_mode) and any(rests):
                for name in _candidates(place):
                    if below := {left for rest in rests for left in globs.descend(rest, name)}:
                        stack.append(((*path, name), below))
            elif _has_links(entry) and any(map(globs.is_matched, rests)):
                yield entry.st_ino, path


def _candidates(directory: bytes) -> Iterator[bytes]:
    """Most files have one link, which is quicker to see than whether a pattern matches."""
    with os.scandir(directory) as entries:
        for entry in entries:
            with suppress(OSError):  # it has gone
                if entry.is_dir(follow_symlinks=False) or _has_links(os.lstat(entry)):
                    yield entry.name


def _has_links(entry: os.stat_result) -> bool:
    return entry.st_nlink > 1 and stat.S_ISREG(entry.st_mode)
