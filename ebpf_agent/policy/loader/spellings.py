"""The kernel sees real paths, so a rule's `~` and symbolic links are spelled out beforehand."""

import os
import pwd
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ebpf_agent.abi import Action, Callers, Op
from ebpf_agent.policy import globs
from ebpf_agent.policy.globs import Base, Glob, Names, Parts
from ebpf_agent.policy.identity_schema import Match
from ebpf_agent.policy.loader.mounts import Mounts
from ebpf_agent.policy.model import Rule

_MAX_LINKS = 40  # as in the kernel
_HOME = b"home"
_VOLUME_VERSION = "..2*"  # as in ..2027_01_02_03_04_05.678
_NULL = (b"dev", b"null")


def login_homes(root: bytes = b"") -> set[Names]:
    paths = {Path("/root")}
    paths.update(Path(user.pw_dir) for user in pwd.getpwall() if user.pw_shell.endswith("sh"))
    with suppress(OSError):
        paths.update(
            Path("/home", each.name) for each in Path(os.fsdecode(root + b"/home")).iterdir()
        )
    return {globs.split(bytes(path)) for path in paths if path.is_absolute()} - {()}


class Speller:
    def __init__(self, homes: set[Names], mounts: Mounts, root: bytes = b"") -> None:
        self.root = root  # under which the files are found
        self._homes = homes
        self._home_patterns: set[Parts] = {(_HOME, "*")}
        self._home_patterns.update(home for home in homes if home[:-1] != (_HOME,))
        self._mounts = mounts
        self._entries: dict[Names, os.stat_result | None] = {}

    def rule(self, rule: Rule) -> Rule:
        restrictive = rule.info.action is not Action.ALLOW
        return replace(
            rule,
            paths=self.spell(rule.paths, restrictive),
            programs=self.spell(rule.programs, restrictive and rule.callers is Callers.LISTED),
        )

    def match(self, match: Match, *, restrictive: bool) -> Match:
        if not match.program:
            return match
        return match.model_copy(update={"program": self.spell(match.program, restrictive)})

    def real(self, glob: Glob) -> set[Parts]:
        """Return a pattern for each home that it may mean, with no link in its literal prefix."""
        return {self._follow(parts, True)[-1] for parts in self._expand(glob, self._homes)}

    def spell(self, written: Iterable[Glob], restrictive: bool) -> tuple[Glob, ...]:
        spelled: set[Glob] = set()
        for glob in written:
            if glob.base is Base.WORKSPACE:
                spelled.add(glob)
                continue
            plain = self._expand(glob, self._home_patterns)
            others = {
                spelling
                for parts in plain | self._expand(glob, self._homes)
                for spelling in self._follow(parts, restrictive)[1:]
            }
            if restrictive:
                others.update(*(self._mounts.aliases(parts) for parts in plain | others))
            # A file that is linked or bound to /dev/null is switched off, not moved there.
            others = {parts for parts in others if parts[:2] != _NULL}
            spelled.update(Glob(Base.ROOT, parts) for parts in plain | others)
        return tuple(sorted(spelled, key=repr))

    @staticmethod
    def _expand(glob: Glob, homes: Iterable[Parts]) -> set[Parts]:
        return {home + glob.parts for home in homes} if glob.base is Base.HOME else {glob.parts}

    def _follow(self, parts: Parts, any_link: bool) -> list[Parts]:
        """Return the pattern, and what it becomes after each link in its literal prefix."""
        spellings = [parts]
        left, wild = globs.literal_prefix(parts)
        real: Names = ()
        fixed = True  # only root can change where the path has led so far
        while left and len(spellings) <= _MAX_LINKS:
            name, left = left[0], left[1:]
            if name in (b".", b".."):
                real = real[:-1] if name == b".." else real
                spellings[-1] = real + left + wild
                continue
            path = (*real, name)
            # The links in /proc lead somewhere else for each process.
            entry = None if path[0] == b"proc" else self._entry(path)
            if entry is None:
                break
            fixed = fixed and _only_root_replaces(entry, self._entry(real))
            if not stat.S_ISLNK(entry.st_mode):
                real = path
                continue
            if not (any_link or fixed):
                break
            try:
                target = os.readlink(self.root + globs.join(path))  # noqa: PTH115 (bytes)
            except OSError:
                break
            real = () if target.startswith(b"/") else real
            left = globs.split(target) + left
            spellings.append(real + left + wild)
        return spellings

    def _entry(self, path: Names) -> os.stat_result | None:
        if path not in self._entries:
            try:
                self._entries[path] = os.lstat(self.root + globs.join(path))
            except OSError:
                self._entries[path] = None
        return self._entries[path]


def in_volumes(rule: Rule) -> Rule:
    """Each file of a pod's Secret or ConfigMap is a link into a directory beside it, which the
    kubelet names by the time."""
    if rule.info.action is Action.ALLOW and not rule.info.mark:
        return rule
    more = []
    for glob in rule.paths if {Op.READ, Op.EXEC}.intersection(rule.ops) else ():
        name = len(glob.parts) - (2 if glob.parts[-1:] == ("**",) else 1)
        directory, rest = glob.parts[:name], glob.parts[name:]
        if name >= 0 and directory[-1:] != ("**",):
            more.append(Glob(glob.base, (*directory, _VOLUME_VERSION, *rest)))
    return replace(rule, paths=(*rule.paths, *more))


def in_any_version(rule: Rule) -> Rule:
    """For links that already lead into such a directory, which each update replaces."""

    def widened(part: bytes | str) -> bytes | str:
        return _VOLUME_VERSION if isinstance(part, bytes) and part.startswith(b"..2") else part

    paths = (Glob(glob.base, tuple(map(widened, glob.parts))) for glob in rule.paths)
    return replace(rule, paths=tuple(dict.fromkeys(paths)))


def _only_root_replaces(entry: os.stat_result, directory: os.stat_result | None) -> bool:
    if directory is None or directory.st_uid != 0:
        return False
    if directory.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return bool(directory.st_mode & stat.S_ISVTX) and entry.st_uid == 0
    return True
