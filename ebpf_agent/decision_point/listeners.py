"""The sockets behind an address."""

import errno
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ebpf_agent.errors import Error, InputError


@contextmanager
def bound(address: str, local_only: bool) -> Iterator[tuple[list[socket.socket], str]]:
    """Binds `host:port` or `unix:path`. Also yields the address, with the port chosen for 0."""
    with ExitStack() as stack:
        try:
            if address.startswith("unix:"):
                sockets = [_bind_path(Path(address.removeprefix("unix:")), stack)]
            else:
                sockets = _bind_port(address, local_only, stack)
                address = f"{address.rpartition(':')[0]}:{sockets[0].getsockname()[1]}"
        except (OSError, ValueError) as error:
            cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
            raise Error(f"Can't listen on {address}: {cause}. Choose another address.") from error
        yield sockets, address


def _bind_path(path: Path, stack: ExitStack) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()  # left by a server that was killed
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(path))
    stack.callback(path.unlink, missing_ok=True)
    listener.listen()
    return listener


def _bind_port(address: str, local_only: bool, stack: ExitStack) -> list[socket.socket]:
    host, _, digits = address.rpartition(":")
    if not (host and host.isascii() and digits.isdecimal() and int(digits) < 65536):
        raise InputError(f"{address!r} is not an address. Give HOST:PORT or unix:PATH.")
    found = socket.getaddrinfo(host.strip("[]").encode(), 0, type=socket.SOCK_STREAM)
    places = {place: family for family, *_, place in found}
    if local_only and not all(ipaddress.ip_address(place[0]).is_loopback for place in places):
        raise InputError(
            f"Other hosts could reach {address}. Give --tls-cert, --tls-key and --token-file,"
            " or --insecure if something else protects it."
        )
    port, sockets, failures = int(digits), [], []
    for (ip, _, *scope), family in places.items():
        try:
            listener = socket.create_server(
                (ip, port, *scope), family=family, dualstack_ipv6=ip == "::"
            )
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise
            failures.append(error)  # such as localhost's ::1 on a host without IPv6
        else:
            # asyncio would do this only for a socket that names its protocol.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sockets.append(stack.enter_context(listener))
            port = listener.getsockname()[1]
    if not sockets:
        raise failures[0]
    return sockets
