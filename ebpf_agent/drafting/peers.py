"""From the peers that an agent reached, and the ports that it opened, to rules."""

import re
from collections import defaultdict
from collections.abc import Iterator
from ipaddress import ip_address
from typing import NamedTuple

from ebpf_agent.drafting.history import Entry
from ebpf_agent.policy import addresses, hosts

FIRST_EPHEMERAL_PORT = 32768
MANY_PORTS = 3  # this many ephemeral ports of one peer were not chosen by anybody

_LOCAL_NAME = re.compile(r"(.*\.)?localhost[46]?(\..*)?|ip6-.*")


class Peer(NamedTuple):
    key: str  # "host" or "address"
    name: str
    port: int

    @property
    def is_local(self) -> bool:
        return self.key == "address" and ip_address(self.name).is_loopback


def peer_of(entry: Entry) -> Peer | None:
    """Return None for a name that no rule could spell without a wildcard."""
    try:
        peer, port = hosts.parse_endpoint(entry.target)
        if not isinstance(peer, str):
            network = addresses.destination(peer) if entry.op == "connect" else peer
            if not entry.host or (network.is_loopback and _LOCAL_NAME.fullmatch(entry.host)):
                return Peer("address", str(network.network_address), port)
        name = entry.host or str(peer)
        return None if "*" in name or "?" in name else Peer("host", hosts.parse_glob(name), port)
    except ValueError:
        return None


def conditions(peers: set[Peer], listeners: set[Peer]) -> Iterator[dict[str, list[object]]]:
    """Yield a condition for each set of ports. `listeners` are the agent's own."""
    groups: defaultdict[tuple[int, ...], dict[str, list[object]]] = defaultdict(dict)
    for (key, name), ports in _fixed_ports(peers, listeners):
        groups[ports].setdefault(key, []).append(name)
    for ports, condition in sorted(groups.items()):
        yield condition | ({"port": list(ports)} if ports else {})


def doubtful_ports(peers: set[Peer], listeners: set[Peer]) -> set[str]:
    """Name the local servers that are granted at a port which the kernel may have chosen."""
    fixed = dict(_fixed_ports(peers, listeners))
    local = (peer for peer in peers if peer.is_local and fixed[peer.key, peer.name])
    return {f"{peer.name}:{peer.port}" for peer in local if peer.port >= FIRST_EPHEMERAL_PORT}


def _fixed_ports(
    peers: set[Peer], listeners: set[Peer]
) -> Iterator[tuple[tuple[str, str], tuple[int, ...]]]:
    """Yield each peer's ports, or none if they differ from run to run."""
    own, are_listeners = {listener.port for listener in listeners}, peers <= listeners
    ports: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for peer in peers:
        ports[peer.key, peer.name].add(peer.port)
    for (key, name), used in sorted(ports.items()):
        ephemeral = {port for port in used if port >= FIRST_EPHEMERAL_PORT}
        is_own = ephemeral & own and (are_listeners or Peer(key, name, 0).is_local)
        yield (key, name), () if is_own or len(ephemeral) >= MANY_PORTS else tuple(sorted(used))
