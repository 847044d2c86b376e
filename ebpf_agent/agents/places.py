"""The container that a process runs in, and its pod."""

import re
from typing import Any, Self

import msgspec

# The first pod and the first container within it: a workload may choose the names below its own.
_POD = re.compile(r"kubepods[^/]*/(?:[^/]+/)??[^/]*pod([0-9a-f_-]{32,36})(?:\.slice)?/")
_CONTAINER = re.compile(r"[0-9a-f]{64}")


class Place(msgspec.Struct, frozen=True, gc=False):
    container_id: str
    pod_uid: str | None = None
    # From the API server.
    node: str | None = None
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    image: str | None = None

    @classmethod
    def of(cls, cgroup: str) -> Self | None:
        """As much as a cgroup's path tells."""
        if (pod := _POD.search(cgroup)) and (id := _CONTAINER.search(cgroup, pod.end())):
            return cls(id[0], pod[1].replace("_", "-"))
        return cls(id[0]) if (id := _CONTAINER.search(cgroup)) else None

    @property
    def is_partial(self) -> bool:
        return bool(self.pod_uid and not self.container)


def shown(place: Place | None) -> dict[str, Any]:
    """The fields that `ps`, `inventory` and events have in common."""
    keys = "container_id", "namespace", "pod", "container", "image"
    return {key: getattr(place, key) for key in keys} if place else {}
