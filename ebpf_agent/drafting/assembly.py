"""Converts an Agent Assembly policy, and names what has no equivalent."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from ebpf_agent.drafting.draft import Draft, profile_name
from ebpf_agent.policy import globs, hosts
from ebpf_agent.policy.document import Document
from ebpf_agent.policy.fields import suggest

_ENVELOPE = "apiVersion", "kind", "metadata", "spec"
_CONVERTED = "version", "scope", "network", "filesystem", "capabilities"
_NO_EQUIVALENT = {
    "tools": "the kernel sees programs, not tool calls",
    "budget": "spending is not measured",
    "data": "the content of traffic is not read",
    "schedule": "rules hold at all hours",
    "syscalls": "system calls are not filtered by name",
    "approval": "give a rule the action ask",
    "approval_timeout_secs": "give a rule the action ask",
}
_CAPABILITIES = (
    "file_read",
    "file_write",
    "file_delete",
    "network_outbound",
    "network_inbound",
    "terminal_exec",
    "agent_spawn",
)
_NAMED_CAPABILITIES = "mcp_tool:", "model:"

Location = tuple[str | int, ...]


def convert(document: Document, name: str | None, runtime: Sequence[str]) -> Draft:
    """`runtime` has the patterns of what the agent itself must read and execute."""
    return _Converter(document).draft(name, runtime)


class _Converter:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._notes: list[tuple[int, str]] = []
        wrapped = isinstance(document.root, dict) and "spec" in document.root
        self._spec: Location = ("spec",) if wrapped else ()

    def draft(self, name: str | None, runtime: Sequence[str]) -> Draft:
        title = self._read_envelope()
        self._read_spec()
        denied = self._denied_capabilities()
        draft = Draft(name or profile_name(title), f"From the Agent Assembly policy {title}.")
        self._convert_exec(draft, denied, runtime)
        self._convert_files(draft, denied, runtime)
        self._convert_network(draft, denied)
        draft.notes += (f"Line {line}: {note}." for line, note in sorted(self._notes))
        return draft

    def _read_envelope(self) -> str:
        if not self._spec:
            return "imported"
        envelope = self._mapping((), _ENVELOPE) or {}
        if envelope.get("kind", "Policy") != "Policy":
            raise self._document.error("expected kind: Policy", "kind")
        metadata = envelope.get("metadata")
        name = metadata.get("name") if isinstance(metadata, dict) else None
        return name if isinstance(name, str) else "imported"

    def _read_spec(self) -> None:
        root = self._document.root
        if isinstance(root, dict) and "profiles" in root:
            raise self._document.error("this is already a policy of ebpf-agent", "profiles")
        spec = self._mapping(self._spec, (*_CONVERTED, *_NO_EQUIVALENT))
        if not spec:
            raise self._document.error("the policy is empty", *self._spec)
        for key in spec.keys() & _NO_EQUIVALENT.keys():
            self._note((*self._spec, key), f"{key} has no equivalent: {_NO_EQUIVALENT[key]}")
        if spec.get("scope") not in (None, "global"):
            self._note(
                (*self._spec, "scope"),
                "scope has no equivalent: the profile binds the agents that are run under it",
            )

    def _denied_capabilities(self) -> set[str]:
        """An allow list, unless it is empty, denies all that it leaves out."""
        section = (*self._spec, "capabilities")
        self._mapping(section, ("allow", "deny"))
        listed: dict[str, set[str]] = {"allow": set(), "deny": set()}
        for key, words in listed.items():
            for word, where in self._items((*section, key)):
                if word.startswith(_NAMED_CAPABILITIES):
                    self._note(where, f"{word} has no equivalent: tools and models are not seen")
                elif word not in _CAPABILITIES:
                    hint = suggest(word, _CAPABILITIES)
                    raise self._document.error(f"unknown capability {word!r}; {hint}", *where)
                words.add(word)
        denied = listed["deny"] | (
            set(_CAPABILITIES) - listed["allow"] if listed["allow"] else set()
        )
        if "file_delete" in denied and "file_write" not in denied:
            cause = "the agent can delete whatever it can write"
            self._note(section, f"denying file_delete has no equivalent: {cause}")
        if "file_write" in denied - listed["deny"] and "file_delete" not in denied:
            cause = "the agent can't delete what it can't write"
            self._note(section, f"allowing only file_delete has no equivalent: {cause}")
        if "agent_spawn" in denied:
            cause = "sub-agents can start, bound by this profile"
            self._note(section, f"denying agent_spawn has no equivalent: {cause}")
        return denied

    def _convert_exec(self, draft: Draft, denied: set[str], runtime: Sequence[str]) -> None:
        if "terminal_exec" not in denied:
            return
        draft.default["exec"] = "deny"
        if runtime:
            draft.add("runtime-programs", "allow", exec={"program": list(runtime)})
        else:
            draft.notes.append("No program may start, not even the agent: name it with --runtime.")

    def _convert_files(self, draft: Draft, denied: set[str], runtime: Sequence[str]) -> None:
        self._mapping((*self._spec, "filesystem"), ("read", "write"))
        for access in "read", "write":
            trees = self._trees((*self._spec, "filesystem", access))
            if f"file_{access}" in denied:
                trees = []
            if trees is None or "/**" in trees:
                continue
            if access == "read" and not runtime:
                draft.notes.append(
                    "The limit on reading also binds the agent's own code and libraries: "
                    "name them with --runtime."
                )
            if paths := [*trees, *(runtime if access == "read" else ["/dev/null"])]:
                draft.add(f"may-{access}", "allow", file={"path": paths, "access": access})
            draft.add(
                f"no-other-{access}",
                "deny",
                file={"path": "/**", "access": access},
                reason=f"The policy lets this agent {access} only what it lists.",
            )

    def _trees(self, section: Location) -> list[str] | None:
        if self._mapping(section, ("allow",)) is None:
            return None
        trees = []
        for path, where in self._items((*section, "allow")):
            if not path.startswith("/"):
                raise self._document.error(f"{path!r} is not an absolute path", *where)
            if any(special in path for special in ("*", "?", "${")):
                self._note(where, f"{path} is left out: it is a literal name there, but not here")
                continue
            trees.append("/".join(["", *(n for n in path.split("/") if n not in ("", ".")), "**"]))
            try:
                globs.parse(trees[-1])
            except ValueError as error:
                raise self._document.error(str(error), *where) from None
        return list(dict.fromkeys(trees))

    def _convert_network(self, draft: Draft, denied: set[str]) -> None:
        section = (*self._spec, "network")
        stated = self._mapping(section, ("allowlist",)) is not None
        entries = list(self._items((*section, "allowlist")))
        if "network_inbound" in denied:
            draft.default["listen"] = "deny"
        if "network_outbound" in denied:
            draft.default["connect"] = "deny"
        elif stated and all(entry != "*" for entry, _ in entries):
            draft.default["connect"] = "deny"
            peers: dict[str, list[str]] = {}
            for entry, where in entries:
                if peer := _peer(entry):
                    peers.setdefault(peer[0], []).append(peer[1])
                else:
                    self._note(where, f"{entry} is left out: it is no host, address or *.suffix")
            if peers:
                draft.add("allowlist", "allow", connect=peers)

    def _note(self, where: Location, text: str) -> None:
        self._notes.append((self._document.line(*where), text))

    def _value(self, where: Location) -> Any:
        value = self._document.root
        for key in where:
            value = value.get(key) if value else None
        return None if value == "~" else value

    def _mapping(self, where: Location, keys: Collection[str]) -> dict[str, Any] | None:
        value = self._value(where)
        if value is not None and not isinstance(value, dict):
            raise self._document.error(f"expected keys such as {next(iter(keys))}", *where)
        for key in value or ():
            if key not in keys:
                raise self._document.error(
                    f"unknown key {key!r}; {suggest(key, keys)}", *where, key
                )
        return value

    def _items(self, where: Location) -> Iterator[tuple[str, Location]]:
        value = self._value(where)
        if value is not None and not isinstance(value, list):
            raise self._document.error(f"expected a list in {where[-1]}", *where)
        for index, item in enumerate(value or ()):
            if not isinstance(item, str) or not item.strip():
                raise self._document.error("expected a single value", *where, index)
            yield item.strip(), (*where, index)


def _peer(entry: str) -> tuple[str, str] | None:
    """Only a leading `*.` is a wildcard to Agent Assembly, so any other must not become one."""
    with suppress(ValueError):
        address = ip_address(entry.removeprefix("[").removesuffix("]"))
        return None if "%" in entry else ("address", str(address))
    with suppress(ValueError):
        if not {"*", "?"}.intersection(entry.removeprefix("*.")):
            return "host", hosts.parse_glob(entry)
    return None
