"""This node's pods, and which selectors take in each of their containers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ebpf_agent.agents.places import Place
from ebpf_agent.kubernetes.api import Object
from ebpf_agent.policy.identity_schema import Match, Selector, Sidecar
from ebpf_agent.policy.selection import Assignment, assignment_of


class Container(msgspec.Struct, frozen=True):
    name: str
    image: str = ""

    @property
    def image_names(self) -> set[str]:
        """As written, without its digest, and without its tag too."""
        tagged = self.image.partition("@")[0]
        return {self.image, tagged, re.sub(":[^/]*$", "", tagged)}


class _Spec(msgspec.Struct, frozen=True, rename="camel"):
    node_name: str = ""
    service_account_name: str = ""
    containers: tuple[Container, ...] | None = None
    init_containers: tuple[Container, ...] = ()
    ephemeral_containers: tuple[Container, ...] = ()


class _Started(msgspec.Struct, frozen=True):
    name: str
    id: str = msgspec.field(name="containerID", default="")  # runtime://ID


class _Status(msgspec.Struct, frozen=True, rename="camel"):
    container_statuses: tuple[_Started, ...] = ()
    init_container_statuses: tuple[_Started, ...] = ()
    ephemeral_container_statuses: tuple[_Started, ...] = ()


class Pod(Object, frozen=True):
    """Nothing else is kept of a pod, whose spec may hold secrets."""

    spec: _Spec = _Spec()
    status: _Status = _Status()

    def differs(self, old: Pod | None) -> bool:
        """In anything that a selector could tell."""
        return not old or (self.metadata.labels, self.spec, self.status) != (
            old.metadata.labels,
            old.spec,
            old.status,
        )

    def containers(self, id: str, pid: int) -> list[Container] | None:
        """What the spec says of a container with this process: nothing if it is the sandbox, and
        None if that is not known yet. There are several only if its mounts are in doubt."""
        spec, status = self.spec, self.status
        statuses = status.container_statuses + status.init_container_statuses
        statuses += status.ephemeral_container_statuses
        names = {each.name for each in statuses if each.id.endswith(f"://{id}")}
        try:
            if not (names := names or _mounted_names(self.metadata.uid, pid)):
                return []
        except OSError:  # the process has gone
            return None
        every = *(spec.containers or ()), *spec.init_containers, *spec.ephemeral_containers
        return [each for each in every if each.name in names] or None

    def complete(self, place: Place, pid: int) -> Place:
        metadata, node = self.metadata, self.spec.node_name
        place = replace(place, node=node, namespace=metadata.namespace, pod=metadata.name)
        if found := self.containers(place.container_id, pid):
            return replace(place, container=found[0].name, image=found[0].image)
        return place


def assignments(
    selectors: Iterable[Selector], pod: Pod, containers: Sequence[Container]
) -> list[Assignment]:
    """The first names the instance, so those come first that a pod's author has least say in."""
    met = [each for each in selectors if any(_takes(each, pod, one) for one in containers)]
    met.sort(key=lambda each: (bool(each.match.pod_labels), not _is_given(each.match)))
    return list(map(assignment_of, met))


def _is_given(match: Match) -> bool:
    return bool(match.namespace or match.service_account)


def _takes(selector: Selector, pod: Pod, container: Container) -> bool:
    match = selector.match
    return (
        _describes(match, pod, container)
        and _allows(match.service_account, pod.spec.service_account_name)
        and _has_labels(match.pod_labels or {}, pod.metadata.labels)
        and not any(_describes(each, pod, container) for each in selector.sidecars)
    )


def _describes(keys: Match | Sidecar, pod: Pod, container: Container) -> bool:
    return (
        _allows(keys.namespace, pod.metadata.namespace)
        and _allows(keys.container, container.name)
        and _allows(keys.image, *container.image_names)
    )


def _has_labels(wanted: Mapping[str, Sequence[str]], labels: Mapping[str, str]) -> bool:
    return all(key in labels and _allows(globs, labels[key]) for key, globs in wanted.items())


def _allows(globs: Sequence[str], *values: str) -> bool:
    """A key that is not given allows everything."""
    patterns = (glob.replace("[", "[[]") for glob in globs)
    return not globs or any(fnmatchcase(value, each) for each in patterns for value in values)


def _mounted_names(uid: str, pid: int) -> set[str]:
    """A container's ID reaches the API server only after it has started. But under any runtime,
    the kubelet gives it a termination log from a directory that bears its name."""
    mounts = Path(f"/proc/{pid}/mountinfo").read_text(errors="replace")
    source = rf"^(?:\S+ ){{3}}\S*/{re.escape(uid)}/containers/([^/ ]+)/"
    return set(re.findall(source, mounts, re.MULTILINE))
