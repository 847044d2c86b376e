"""The options that concern the audit log."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import click

from ebpf_agent import paths
from ebpf_agent.cli.options import together
from ebpf_agent.durations import parse_duration

_MIN_SIZE = 16 << 20

state_dir_option = click.option(
    "--state-dir",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    default=paths.STATE_DIR,
    show_default=True,
    envvar="EBPF_AGENT_STATE_DIR",
    show_envvar=True,
    help="Where the audit log is kept.",
)


def _option[F: Callable[..., Any]](flag: str, *name: str, **settings: Any) -> Callable[[F], F]:
    variable = "EBPF_AGENT_" + flag[2:].replace("-", "_").upper()
    return click.option(flag, *name, envvar=variable, show_envvar=True, **settings)


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 500M or 2G")
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if 0 < size < _MIN_SIZE:
        raise ValueError(f"{text!r} is too small; the least is {_MIN_SIZE >> 20}M")
    return size


def _age(text: str) -> float:
    seconds = parse_duration(text)
    # Whoever writes 30 means days, and would lose the log.
    if seconds and text.strip()[-1].isdigit():
        raise ValueError(f"{text!r} needs a unit, as in {text.strip()}d")
    return seconds


def _url(text: str) -> str:
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write it like https://collector.example.com:4318")
    if parts.username is not None:
        raise ValueError("give credentials in EBPF_AGENT_OTLP_HEADERS, and not in the URL")
    return parts.geturl()


def _headers(_context: object, _option: object, text: str | None) -> tuple[tuple[str, str], ...]:
    """As in OTEL_EXPORTER_OTLP_HEADERS. An error must not repeat the text."""
    headers = []
    for pair in filter(str.strip, (text or "").split(",")):
        name, equals, value = (unquote(part.strip()) for part in pair.partition("="))
        if not (equals and re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isprintable()):
            raise click.BadParameter("write NAME=VALUE pairs with commas between them")
        headers.append((name, value))
    return tuple(headers)


def _address(text: str) -> tuple[str, int]:
    host, colon, port = text.strip().rpartition(":")
    if not (colon and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{text!r} is not an address; write it like 127.0.0.1:9464 or :9464")
    return host.strip("[]"), int(port)


# The daemon's, which are the fields of `audit.settings.Settings`.
log_options = together(
    _option(
        "--log-max-size",
        "max_size",
        type=_size,
        default="1G",
        metavar="SIZE",
        help="Remove records to keep the log under this size; 0 for no limit.",
    ),
    _option(
        "--log-max-age",
        "max_age",
        type=_age,
        default="90d",
        metavar="DURATION",
        help="Remove records that are older; 0 for no limit.",
    ),
    _option("--export-stdout", is_flag=True, help="Print every event as a line of JSON."),
    _option(
        "--otlp-endpoint",
        type=_url,
        metavar="URL",
        help="Send every event to this OTLP/HTTP collector.",
    ),
    _option(
        "--otlp-headers",
        callback=_headers,
        metavar="NAME=VALUE,...",
        help="Headers for the collector. Give secrets in the variable.",
    ),
    _option(
        "--metrics-address",
        type=_address,
        metavar="HOST:PORT",
        help="Serve /metrics, /healthz and /readyz there.",
    ),
)
