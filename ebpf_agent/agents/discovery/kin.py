"""How a sighted process stands to those above it."""

import os
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from ebpf_agent.agents.discovery.clues import CODE, NAMES, Catalogue
from ebpf_agent.agents.discovery.trails import Sighting, Trails
from ebpf_agent.agents.workloads import Workload

_REMEMBERED = 1024


class Kin:
    def __init__(self, trails: Trails) -> None:
        self._trails = trails
        self._recent: OrderedDict[int, Sighting] = OrderedDict()  # they may have exited by now

    def remember(self, seen: Sighting) -> None:
        self._recent[seen.pid] = seen
        self._recent.move_to_end(seen.pid)
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)

    def wrappers(self, seen: Sighting, agent: str | None, catalogue: Catalogue) -> list[Sighting]:
        """The process, then those above it that are the same run of the same agent: a script that
        started the real program, or the parent of a forked worker."""
        chain = [seen]
        while agent and (owner := self._look(chain[-1].owner)) and owner.pid in seen.ancestors:
            kinds = {clue.kind for clue in catalogue.clues(owner.bits) if clue.agent == agent}
            forked = kinds & CODE and (owner.program, owner.script) == (seen.program, seen.script)
            if owner in chain or not (forked or kinds & NAMES):
                break
            chain.append(owner)
        return chain

    def is_helper(self, seen: Sighting) -> bool:
        """Whether an ancestor runs the same program, as Codex does for its `apply_patch`."""
        above = filter(None, map(self._trails.sighting, seen.ancestors))
        return any((each.program, each.script) == (seen.program, seen.script) for each in above)

    def is_launched_by(self, seen: Sighting, pid: int, catalogue: Catalogue) -> bool:
        """Whether that ancestor and all between do nothing but start it."""
        return pid in seen.ancestors[: self._launchers(seen, catalogue)]

    def serves_its_starter(self, seen: Sighting, catalogue: Catalogue) -> bool:
        """An MCP server's library is its client's too. But a server is started with no shell, and
        is spoken to on its standard input."""
        starter = seen.ancestors[self._launchers(seen, catalogue) :][:1]
        with suppress(OSError):
            return os.readlink(f"/proc/{seen.pid}/fd/0").startswith(  # noqa: PTH115
                ("pipe:", "socket:")
            ) and not any(self._is_called(pid, catalogue.signatures.shells) for pid in starter)
        return False

    def _launchers(self, seen: Sighting, catalogue: Catalogue) -> int:
        """How many of its nearest ancestors are launchers, or shells that those started."""
        count = 0
        for index, pid in enumerate(seen.ancestors):
            if self._is_called(pid, catalogue.signatures.launchers):
                count = index + 1
            elif index > count or not self._is_called(pid, catalogue.signatures.shells):
                break
        return count

    def _is_called(self, pid: int, globs: Sequence[str]) -> bool:
        try:
            paths = [Workload.of(pid).program]
        except ProcessLookupError:
            return False
        if trail := self._trails.get(pid):  # npm overwrites its arguments
            paths.append(os.fsdecode(trail.script))
        return any(fnmatchcase(Path(path).name, glob) for path in paths for glob in globs)

    def _look(self, pid: int) -> Sighting | None:
        return self._recent.get(pid) or self._trails.sighting(pid) if pid else None
