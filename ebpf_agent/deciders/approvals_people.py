"""Who may answer a request."""

import grp
import os
import pwd
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from ebpf_agent.policy.decider_schema import Approvers


@dataclass(frozen=True)
class Person:
    uid: int
    name: str
    groups: frozenset[str] = frozenset()  # each by its name and by its number

    @classmethod
    def look_up(cls, uid: int) -> Self:
        """Asks the user database, which may be slow, so that leaving a group counts at once."""
        try:
            user = pwd.getpwuid(uid)
        except KeyError:
            return cls(uid, str(uid))
        groups = set()
        for gid in os.getgrouplist(user.pw_name, user.pw_gid):
            groups.add(str(gid))
            with suppress(KeyError):
                groups.add(grp.getgrgid(gid).gr_name)
        return cls(uid, user.pw_name, frozenset(groups))

    def may_decide(self, approvers: Approvers, owner: int) -> bool:
        return (
            self.uid == 0
            or (approvers.owner and self.uid == owner)
            or self.name in approvers.users
            or str(self.uid) in approvers.users
            or not self.groups.isdisjoint(approvers.groups)
        )
