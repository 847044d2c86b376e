"""Reads a policy and fits it to this host. The rest of the package does no I/O."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ebpf_agent.abi import MAX_MARKS, MAX_PROFILES
from ebpf_agent.deciders.files import decider_files
from ebpf_agent.errors import InputError
from ebpf_agent.kernel.filesystems import host_root
from ebpf_agent.policy import layers, protection, schema
from ebpf_agent.policy.decider_schema import Decider
from ebpf_agent.policy.document import MAX_SIZE, Document
from ebpf_agent.policy.hosts import Endpoint
from ebpf_agent.policy.loader.identities import identities
from ebpf_agent.policy.loader.links import find_links
from ebpf_agent.policy.loader.mounts import Mounts
from ebpf_agent.policy.loader.spellings import Speller, in_any_version, in_volumes, login_homes
from ebpf_agent.policy.loader.watch import file_numbers
from ebpf_agent.policy.model import Layer, Policy, Protected

__all__ = ["Policy", "Protected", "load", "read_document"]

_BUILT_IN = Path(__file__).parent.parent / "builtin.yaml"
_MAX_MARKS = MAX_MARKS // 2  # the rest are for those that agents keep from earlier policies
_DEFAULT_PROTECTED = Protected()


def load(path: Path | None, *, protect: Protected = _DEFAULT_PROTECTED) -> Policy:
    """Load the built-in profiles, and those of the file if there is one."""
    written: dict[str, tuple[schema.Profile, Document]] = {}
    stated: dict[str, Layer] = {}
    deciders: dict[str, Decider] = {}
    proxies: tuple[Endpoint, ...] = ()
    for document in map(read_document, [_BUILT_IN, path] if path else [_BUILT_IN]):
        source = schema.validate(document)
        deciders |= source.deciders
        proxies += source.proxies
        for name, profile in source.profiles.items():
            if name in written or name == protection.NAME:
                cause = f"{name!r} is a built-in profile; choose another name"
                raise document.error(cause, "profiles", name)
            if len(written) == MAX_PROFILES:
                raise document.error(f"over the limit of {MAX_PROFILES} profiles", "profiles", name)
            written[name] = profile, document
            stated[name] = layers.layer(name, source, document)
            if document.file == str(_BUILT_IN):
                stated[name] = layers.spare_own_servers(stated[name])
    secret, read_only = decider_files(deciders)
    files = file_numbers([*secret, *read_only])
    stated[protection.NAME] = protection.layer(_absolute(protect, secret, [*read_only, path]))
    flattener = layers.Flattener(written, stated, has_proxies=bool(proxies))
    profiles = {name: flattener.profile(name) for name in written}

    marks = {rule.mark for profile, _ in written.values() for rule in profile.rules} - {None}
    if len(marks) > _MAX_MARKS:
        raise document.error(f"over the limit of {_MAX_MARKS} different marks", "profiles")

    mounts = Mounts.read()
    speller = Speller(login_homes(), mounts)
    spelled = _spelled(stated, speller)
    if root := host_root():  # then our own links stand for an image's, and the host's count too
        mounts = Mounts.read("1")
        speller = Speller(login_homes(root), mounts, root)
        on_host = _spelled(stated, speller)
        spelled = {name: _joined(layer, on_host[name]) for name, layer in spelled.items()}
    if root or any(each.match.needs_pod for each in source.agents):
        for name in spelled.keys() - {protection.NAME}:
            spelled[name] = replace(
                spelled[name], rules=tuple(map(in_volumes, spelled[name].rules))
            )
    own = spelled[protection.NAME]
    spelled[protection.NAME] = replace(own, rules=tuple(map(in_any_version, own.rules)))
    rules = [rule for layer in stated.values() for rule in layer.rules]
    meaning = sorted((name, entry[0]) for name, entry in written.items()), sorted(deciders.items())
    digest = hashlib.sha256(
        repr((meaning, proxies, source.agents, source.ungoverned)).encode()
    ).hexdigest()[:12]
    links = find_links(rules, speller, mounts)
    whose = identities(source, document, profiles, speller)
    file = str(path) if path else None
    return Policy(file, digest, profiles, spelled, deciders, proxies, links, *whose, files)


def _spelled(stated: dict[str, Layer], speller: Speller) -> dict[str, Layer]:
    return {
        name: replace(layer, rules=tuple(map(speller.rule, layer.rules)))
        for name, layer in stated.items()
    }


def _joined(ours: Layer, theirs: Layer) -> Layer:
    rules = (
        replace(
            one,
            paths=tuple(dict.fromkeys(one.paths + other.paths)),
            programs=tuple(dict.fromkeys(one.programs + other.programs)),
        )
        for one, other in zip(ours.rules, theirs.rules, strict=True)
    )
    return replace(ours, rules=tuple(rules))


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            return Document(str(path), file.read(MAX_SIZE + 1))
    except OSError as error:
        raise InputError(f"{path}: can't read the policy: {error.strerror}") from None


def _absolute(
    protect: Protected, secret: Iterable[Path], read_only: Iterable[Path | None]
) -> Protected:
    def absolute(path: Path) -> Path:
        return path.resolve() if ".." in path.parts else path.absolute()

    return Protected(
        tuple(map(absolute, [*protect.secret, *secret])),
        tuple(map(absolute, [*protect.read_only, *filter(None, read_only)])),
        absolute(protect.admin_socket),
        tuple(map(absolute, protect.code)),
    )
