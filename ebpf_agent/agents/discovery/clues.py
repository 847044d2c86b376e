"""Signatures as automata. Each pattern emits the number of a clue, or of a sign."""

import os
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from ipaddress import ip_network
from typing import NamedTuple

from ebpf_agent.agents.discovery import abi
from ebpf_agent.agents.discovery.abi import Sense, Sign
from ebpf_agent.agents.discovery.signatures import Signature, Signatures
from ebpf_agent.errors import InputError
from ebpf_agent.policy import addresses, globs
from ebpf_agent.policy.automaton import Pattern, TooComplexError, Trie, Wildcard
from ebpf_agent.policy.cells import Cells
from ebpf_agent.policy.hosts import Endpoint

_LOCALHOST = ip_network("127.0.0.1"), ip_network("::1")


class Kind(Enum):
    PROGRAM = auto()
    COMMAND = auto()  # a name that other programs have too
    IMPORT = auto()
    READ = auto()
    STATE = auto()
    MARKER = auto()
    HOST = auto()
    SOCKET = auto()


CODE = {Kind.IMPORT, Kind.READ}
NAMES = {Kind.PROGRAM, Kind.COMMAND}


class Clue(NamedTuple):
    agent: str
    kind: Kind
    text: str = ""


class Catalogue:
    def __init__(
        self,
        signatures: Signatures,
        endpoints: Iterable[Endpoint] = (),
        earlier: Mapping[Clue, int] | None = None,
    ) -> None:
        """The `earlier` numbers keep their meaning, since running processes have them."""
        self.signatures = signatures
        self.endpoints = (*signatures.llm_endpoints, *endpoints)
        self.numbers = dict(earlier or {})
        self.cells = Cells()
        self._clues: dict[int, Clue] = {}
        tries = [Trie() for _ in range(Sense.COUNT)]
        try:
            for sense, pattern, meaning in _patterns(signatures, self.endpoints):
                number = self._number(meaning)
                tries[sense].add(pattern, number, number)
            self.starts = [self.cells.add_automaton(trie, pending=False) for trie in tries]
            fits = len(self.cells.array) <= abi.MAX_PATTERN_CELLS
        except TooComplexError:
            fits = False
        if not fits:
            raise InputError(
                f"the signatures are too complex for the limit of {abi.MAX_PATTERN_CELLS} cells; "
                "use fewer patterns, or fewer wildcards after a * or **"
            )

    def _number(self, meaning: Clue | Sign) -> int:
        if isinstance(meaning, Sign):
            return meaning.bit_length() - 1
        number = self.numbers.setdefault(meaning, abi.FIRST_CLUE + len(self.numbers))
        if number >= abi.MAX_CLUES:
            raise InputError(
                f"the signatures are over the limit of {abi.MAX_CLUES - abi.FIRST_CLUE} clues, "
                "which counts those removed since the daemon started"
            )
        self._clues[number] = meaning
        return number

    @property
    def heritable(self) -> int:
        """The bits that a forked child keeps."""
        numbers = (number for number, clue in self._clues.items() if clue.kind in CODE | NAMES)
        return (
            sum(1 << number for number in numbers)
            | (Sign.INTERPRETER | Sign.SHELL | Sign.CLAIM).value
        )

    def clues(self, bits: int) -> list[Clue]:
        """In the order of the signatures."""
        if not bits >> abi.FIRST_CLUE:
            return []
        return [clue for number, clue in self._clues.items() if bits >> number & 1]

    def match(self, sense: Sense, subject: bytes) -> int:
        """The bits that the kernel would set."""
        return sum(1 << number for number in self.cells.walk(self.starts[sense], subject)[1])

    def match_program(self, path: str) -> int:
        return self.match(Sense.PROGRAM, os.fsencode(path) + b"/\0") if path else 0

    def match_file(self, sense: Sense, path: str) -> int:
        names = globs.split(os.fsencode(_cut(path)))[:-7:-1]
        bits = 0
        for first in range(len(names)):
            bits |= self.match(sense, globs.join(names[first:]) + b"/")
        return bits

    def match_endpoint(self, peer: addresses.Network | str, port: int) -> int:
        return self.match(Sense.ENDPOINT, _endpoint(peer, port))


_Entry = tuple[Sense, Pattern, Clue | Sign]


def _patterns(signatures: Signatures, endpoints: Iterable[Endpoint]) -> Iterator[_Entry]:
    for name, signature in signatures.agents.items():
        yield from _agent_patterns(name, signature)
    for sign, names in (Sign.INTERPRETER, signatures.interpreters), (Sign.SHELL, signatures.shells):
        yield from ((Sense.PROGRAM, _path(f"**/{name}"), sign) for name in names)
    for host in signatures.llm_hosts:
        yield Sense.HOST, globs.text_pattern(host), Sign.CONTACT
    for peer, port in endpoints:
        for spelling in _spellings(peer):
            yield Sense.ENDPOINT, [_endpoint(spelling, port)], Sign.CONTACT
    for ending in signatures.llm_requests:
        for after in b" ", b"?":
            yield Sense.REQUEST, [b"POST ", Wildcard.TEXT, ending.encode() + after], Sign.CALL


def _agent_patterns(name: str, signature: Signature) -> Iterator[_Entry]:
    for glob in signature.programs:
        yield Sense.PROGRAM, _path(glob), Clue(name, Kind.PROGRAM)
    for command in signature.commands:
        yield Sense.PROGRAM, _path(f"**/{command}"), Clue(name, Kind.COMMAND)
    for sense, kind in (Sense.IMPORT, Kind.IMPORT), (Sense.READ, Kind.READ):
        yield from ((sense, _backwards(tail), Clue(name, kind)) for tail in _code(signature, sense))
    for tail in signature.state:
        yield Sense.WRITE, _backwards(tail), Clue(name, Kind.STATE, tail)
    for marker in signature.markers:
        yield Sense.VARIABLE, [f"{marker}=".encode()], Clue(name, Kind.MARKER, marker)
    for host in signature.hosts:
        yield Sense.HOST, globs.text_pattern(host), Clue(name, Kind.HOST, host)
    for variable in signature.id_variables:
        yield Sense.VARIABLE, [f"{variable}=".encode()], Sign.CLAIM
    for path in signature.id_sockets:
        for meaning in Clue(name, Kind.SOCKET), Sign.CLAIM:
            yield Sense.SOCKET, [*globs.text_pattern(path), *[b"\0"] * path.endswith("*")], meaning


def _code(signature: Signature, sense: Sense) -> Iterator[str]:
    """The ends of the paths that hold an agent's code."""
    yield from signature.directories
    for module in signature.python:
        package = module.replace(".", "/")
        yield from (f"site-packages/{package}", f"dist-packages/{package}")
        # Anywhere else, a directory may merely have the same name.
        first = "__pycache__/__init__.*" if sense is Sense.IMPORT else "__init__.py"
        yield f"{package}/{first}"
    if sense is Sense.READ:
        yield from (f"node_modules/{package}" for package in signature.node)


def _path(glob: str) -> Pattern:
    return globs.path_pattern(globs.parse(glob).parts)


def _backwards(tail: str) -> Pattern:
    return _path(f"/{'/'.join(reversed(_cut(tail).split('/')))}/**")


def _cut(path: str) -> str:
    return "/".join(name[:3] if name.startswith("__") else name for name in path.split("/"))


def _spellings(peer: addresses.Network | str) -> Iterator[addresses.Network | str]:
    """A proxy is told an address as if it were a name."""
    if isinstance(peer, str):
        yield peer
    for network in _LOCALHOST if peer == "localhost" else [peer]:
        if not isinstance(network, str):
            yield addresses.destination(network)
            yield str(network.network_address)


def _endpoint(peer: addresses.Network | str, port: int) -> bytes:
    if isinstance(peer, str):
        return port.to_bytes(2) + peer.encode() + b"\0"
    return port.to_bytes(2) + b"\0" + mapped(peer.network_address.packed)


def mapped(address: bytes) -> bytes:
    """An address in the 16 bytes that the kernel keeps."""
    return address if len(address) == 16 else bytes(10) + b"\xff\xff" + address
