"""Who has to give up how much space, when the log is too large."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from ebpf_agent.audit.index import Share

_Group = tuple[object, ...]  # the start of a share
# Among many small groups, an equal part would leave each with scraps. So each may keep this
# fraction of its parent's space, and beyond that their oldest records go first.
_FLOOR = 16


class Quotas:
    """Space is divided evenly at each level of a share, and what one leaves goes to the others."""

    def __init__(self, usage: Mapping[Share, int], budget: int) -> None:
        self._excess = dict(_excesses(usage, budget, ()))

    @property
    def are_met(self) -> bool:
        return all(excess <= 0 for excess in self._excess.values())

    def take(self, share: Share, size: int) -> bool:
        """Whether the share's oldest records, of this size, have to go."""
        for depth in range(len(share), -1, -1):
            if self._excess.get(share[:depth], 0) > 0:
                self._excess[share[:depth]] -= size
                return True
        return False


def _excesses(
    usage: Mapping[Share, int], budget: int, group: _Group
) -> Iterator[tuple[_Group, int]]:
    if (total := sum(usage.values())) <= budget:
        return
    if group not in usage:
        parts: dict[object, dict[Share, int]] = defaultdict(dict)
        for share, size in usage.items():
            parts[share[len(group)]][share] = size
        sizes = [sum(part.values()) for part in parts.values()]
        most = max(_even_part(sizes, budget), budget // _FLOOR)
        for key, part in parts.items():
            yield from _excesses(part, most, (*group, key))
        total = sum(min(size, most) for size in sizes)
    yield group, total - budget


def _even_part(sizes: Collection[int], budget: int) -> int:
    """The cap under which these sizes fit the budget."""
    for done, size in enumerate(sorted(sizes)):
        if size > (part := budget // (len(sizes) - done)):
            return part
        budget -= size
    return max(sizes)
