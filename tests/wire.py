"""Builds the messages that the kernel's parsers read."""

import socket
import ssl
import struct
from contextlib import suppress


def dns_name(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


def query(name, id=7, kind=1):
    return struct.pack("!6H", id, 0x100, 1, 0, 0, 0) + dns_name(name) + struct.pack("!2H", kind, 1)


def answer(name, *addresses, id=7, aliases=()):
    records = [(5, dns_name(alias)) for alias in aliases]
    for address in addresses:
        family, kind = (socket.AF_INET6, 28) if ":" in address else (socket.AF_INET, 1)
        records.append((kind, socket.inet_pton(family, address)))
    message = struct.pack("!6H", id, 0x8180, 1, len(records), 0, 0) + query(name)[12:]
    for kind, data in records:
        message += b"\xc0\x0c" + struct.pack("!2HIH", kind, 1, 60, len(data)) + data
    return message


def framed(message):
    return struct.pack("!H", len(message)) + message


def client_hello(name):
    """The real one of this Python's TLS library."""
    sent = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def in_records(hello, size):
    """The same handshake, in records of that size."""
    parts = (hello[at : at + size] for at in range(5, len(hello), size))
    return b"".join(hello[:3] + framed(part) for part in parts)


def request(target="/", host=None, *fields, method="GET", body=b""):
    lines = [f"{method} {target} HTTP/1.1", *([f"Host: {host}"] if host else []), *fields]
    return "\r\n".join([*lines, "", ""]).encode() + body
