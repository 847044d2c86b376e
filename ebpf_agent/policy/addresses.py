"""Addresses and networks, each in the one spelling that the kernel judges."""

from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

from ebpf_agent.policy.automaton import Pattern

Network = IPv4Network | IPv6Network

_MAPPED = IPv6Network("::ffff:0:0/96")
_ANY = {4: ip_network("0.0.0.0"), 6: ip_network("::")}
_LOOPBACK = {_ANY[4]: ip_network("127.0.0.1"), _ANY[6]: ip_network("::1")}


def parse_network(text: str) -> Network:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        raise ValueError(f"{text!r} is not an IP address or a network like 10.0.0.0/8") from None
    if "%" in text:
        raise ValueError(f"{text!r} names an interface, which rules can't tell apart")
    if ip_address(address := text.partition("/")[0]) != network.network_address:
        raise ValueError(f"{text!r} has host bits set; write {network} or {address}")
    if isinstance(network, IPv6Network) and network.subnet_of(_MAPPED):
        return IPv4Network((network.network_address.packed[12:], network.prefixlen - 96))
    return network


def parse_port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 5 and int(text) <= 0xFFFF):
        raise ValueError(f"{text!r} is not a port: a number from 0 to 65535")
    return int(text)


def parse_endpoint(text: str) -> tuple[Network, int]:
    """Read "192.0.2.1:443" or "[2001:db8::1]:443"."""
    host, _, port = text.rpartition(":")
    if not host or "/" in host or (":" in host and not host.startswith("[")):
        raise ValueError(f"{text!r} is not ADDRESS:PORT or [ADDRESS]:PORT")
    return parse_network(host.removeprefix("[").removesuffix("]")), parse_port(port)


def endpoint(address: str, port: int) -> str:
    """As `parse_endpoint` reads it."""
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def destination(network: Network) -> Network:
    """A connect to the unspecified address reaches loopback."""
    return _LOOPBACK.get(network, network)


def wildcards(networks: Iterable[Network]) -> set[Network]:
    """Return the unspecified addresses whose listeners also answer on these networks."""
    return {wildcard for network in networks for wildcard in (_ANY[network.version], _ANY[6])}


def subject(network: Network) -> bytes:
    return bytes([network.version]) + network.network_address.packed


def pattern(network: Network) -> Pattern:
    whole, bits = divmod(network.prefixlen, 8)
    known, rest = subject(network)[: 1 + whole], subject(network)[1 + whole :]
    return [known, range(rest[0], rest[0] + (256 >> bits))] if bits else [known]
