"""Tells the kernel how each view of mounts resolves names: its resolvers, and its /etc/hosts."""

import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from ctypes import c_uint32
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from ebpf_agent import abi
from ebpf_agent.kernel.sensor import Sensor

_MAX_FILE = 1 << 20
_MAX_ADDRESSES = 1024  # of one hosts file
_LOOPBACK = IPv4Address("127.0.0.1")


class Resolution:
    def __init__(self, sensor: Sensor) -> None:
        self._sensor = sensor
        self._own_view = Path("/proc/self/ns/mnt").stat().st_ino
        self._told: dict[int, tuple[str, str]] = {}

    def read(self, view: int, pid: int) -> None:
        """Takes the files as a process sees them, before its agent could have changed its root."""
        etc = Path("/etc" if view == self._own_view else f"/proc/{pid}/root/etc")
        files = _read(etc / "resolv.conf"), _read(etc / "hosts")
        if files != self._told.get(view):
            self._told[view] = files
            self._sensor.maps["resolvers"].set(c_uint32(view), parse_resolvers(files[0]))
            self._set_hosts(view, parse_hosts(files[1]))

    def follow_own_view(self) -> None:
        """The host's resolvers change as it moves between networks."""
        self.read(self._own_view, os.getpid())

    def keep_only(self, views: Collection[int]) -> None:
        for view in self._told.keys() - {*views, self._own_view}:
            del self._told[view]
            self._sensor.maps["resolvers"].discard(c_uint32(view))
            self._set_hosts(view, {})

    def _set_hosts(self, view: int, hosts: dict[bytes, abi.HostNames]) -> None:
        table = self._sensor.maps["hosts_files"]
        for key in list(table.keys(abi.AddressKey)):
            if key.scope == view and bytes(key.address) not in hosts:
                table.discard(key)
        with suppress(OSError):  # a full table leaves names unknown, which allows nothing
            for address, names in hosts.items():
                table.set(abi.AddressKey(view, 0, abi.Address.from_buffer_copy(address)), names)
        self._sensor.counters.answers += 1


def parse_resolvers(text: str) -> abi.Resolvers:
    addresses: list[bytes] = []
    suffixes: list[str] = []
    for keyword, *values in _lines(text):
        if keyword == "nameserver" and (address := _address(values[0])):
            addresses.append(packed(_LOOPBACK if address.is_unspecified else address))
        elif keyword in ("search", "domain"):
            suffixes = values[: abi.MAX_SUFFIXES]
    addresses = addresses[: abi.MAX_RESOLVERS] or [packed(_LOOPBACK)]
    resolvers = abi.Resolvers(len(addresses), len(suffixes))
    resolvers.addresses[: len(addresses)] = list(map(abi.Address.from_buffer_copy, addresses))
    resolvers.suffixes[: len(suffixes)] = list(map(_name, suffixes))
    return resolvers


def parse_hosts(text: str) -> dict[bytes, abi.HostNames]:
    found: dict[bytes, list[str]] = defaultdict(list)
    for first, *names in _lines(text):
        # Block lists map names to 0.0.0.0, which is no peer.
        if (address := _address(first)) and not address.is_unspecified:
            found[packed(address)] += map(str.lower, names)
    hosts = {}
    for key, names in list(found.items())[:_MAX_ADDRESSES]:
        kept = list(dict.fromkeys(names))[: abi.MAX_HOSTS_PER_ADDRESS]
        hosts[key] = abi.HostNames(len(kept))
        hosts[key].names[: len(kept)] = list(map(_name, reversed(kept)))  # last is preferred
    return hosts


def _lines(text: str) -> Iterator[list[str]]:
    return (words for line in text.splitlines() if len(words := line.partition("#")[0].split()) > 1)


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None


def packed(address: IPv4Address | IPv6Address) -> bytes:
    return (
        (b"\xff\xff" + address.packed).rjust(16, b"\0") if address.version == 4 else address.packed
    )


def _name(text: str) -> abi.HostName:
    name = text.lower().rstrip(".").encode()[: abi.MAX_HOST - 1]
    return abi.HostName.from_buffer_copy(name.ljust(abi.MAX_HOST, b"\0"))


def _read(path: Path) -> str:
    """A user may have put anything there, a pipe or a device included."""
    with suppress(OSError):
        if stat.S_ISREG(path.stat().st_mode):
            with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return (file.read(_MAX_FILE) or b"").decode(errors="replace")
    return ""
