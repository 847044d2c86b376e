"""Host names and globs of them, each in the one spelling that the kernel judges."""

import os
import re
from encodings import idna
from typing import NamedTuple

from ebpf_agent.policy import addresses

_MAX_NAME = 253
_MAX_LABEL = 63
_DOTS = re.compile("[.\u3002\uff0e\uff61]")  # all that IDNA takes for one
_ADDRESS = re.compile(r"\[?[0-9a-f]*:[0-9a-f]*:.*|[0-9]+\.[0-9.*?]*(/[0-9]+)?", re.IGNORECASE)
_AMBIGUOUS = re.compile("[\u00df\u1e9e\u03c2\u200c\u200d]")  # IDNA 2003 and 2008 differ on these


class Endpoint(NamedTuple):
    peer: addresses.Network | str
    port: int


def parse_glob(text: str) -> str:
    """Read a host pattern. One that could never match is a ValueError."""
    if _ADDRESS.fullmatch(text):
        raise ValueError(f"{text!r} is an IP address, not a name; give it as address")
    if "/" in text:
        raise ValueError(f"{text!r} is a URL; give only its host, like api.example.com")
    if ":" in text:
        name, _, port = text.rpartition(":")
        raise ValueError(f"{text!r} holds a port; write host: {name!r}, port: {port}")
    if text.startswith(".") and text.strip("."):
        raise ValueError(f"{text!r} starts with a dot; write '*{text}' for the names below it")
    glob = ".".join(map(_label, _DOTS.sub(".", text).removesuffix(".").split(".")))
    if not re.fullmatch(r"[a-z0-9_*?-]+(\.[a-z0-9_*?-]+)*", glob):
        raise ValueError(f"{text!r} is not a host name: letters, digits, - and _ between dots")
    if len(glob) > _MAX_NAME or max(map(len, glob.split("."))) > _MAX_LABEL:
        raise ValueError(f"a host is over the limit of {_MAX_NAME} bytes, or {_MAX_LABEL} a label")
    return glob


def parse_endpoint(text: str) -> Endpoint:
    """Read "example.com:443", "192.0.2.1:443" or "[2001:db8::1]:443"."""
    name, _, port = text.rpartition(":")
    if "://" in text:
        raise ValueError(f"{text!r} is a URL; write only its HOST:PORT")
    if not name or "*" in name or "?" in name:
        raise ValueError(f"{text!r} is not one HOST:PORT")
    if ":" in name or _ADDRESS.fullmatch(name):
        return Endpoint(*addresses.parse_endpoint(text))
    return Endpoint(parse_glob(name), addresses.parse_port(port))


def subject(peer: addresses.Network | str) -> bytes:
    """Return what the automata are fed for a name, or for the address that a connect reaches."""
    if isinstance(peer, str):
        return os.fsencode(peer).lower().removesuffix(b".") + b"\0"
    return addresses.subject(addresses.destination(peer))


def _label(label: str) -> str:
    if label.isascii():
        return label.lower()
    if "*" in label or "?" in label:
        raise ValueError(f"{label!r} mixes a wildcard with non-ASCII letters; list the names")
    if _AMBIGUOUS.search(label):
        raise ValueError(f"programs encode {label!r} in two ways; write its xn-- form")
    try:
        return idna.ToASCII(label).decode()
    except UnicodeError:
        raise ValueError(f"{label!r} is not valid in an international host name") from None
