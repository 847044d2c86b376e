"""The files that deciders are configured with."""

import os
import re
import ssl
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from ebpf_agent.audit.redact import REDACTED
from ebpf_agent.deciders.question import DeciderError
from ebpf_agent.errors import InputError
from ebpf_agent.policy.decider_schema import Decider, Tls

MAX_FILE = 64 << 20
_TOKEN = re.compile(rb"(?:\xef\xbb\xbf)?\s*([!-~]{1,8000})\s*")


def decider_files(configs: Mapping[str, Decider]) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """The files that no agent may read, and those that no agent may change."""
    secret: list[str | None] = []
    read_only: list[str | None] = []
    for config in configs.values():
        tls = config.tls or Tls()
        scripts = [word for word in config.command[1:] if os.path.isfile(Path("/", word))]  # noqa: PTH113
        secret += config.token_file, tls.key_file
        read_only += config.policy, config.entities, tls.ca_file, tls.cert_file
        read_only += *config.command[:1], *scripts
    return _paths(secret), _paths(read_only)


def _paths(names: Iterable[str | None]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(Path("/", name) for name in names if name))


def read(name: str) -> bytes:
    try:
        # Opening a FIFO would otherwise wait for ever.
        with open(name, "rb", opener=lambda path, how: os.open(path, how | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE:
                raise InputError(f"{name} is not a regular file of at most {MAX_FILE >> 20} MiB.")
            return file.read()
    except OSError as error:
        raise InputError(f"Can't read {name}: {error.strerror}.") from error


class Token:
    """A bearer token, or none. Its file is read for each request, so it can be replaced."""

    def __init__(self, file: str | None) -> None:
        self._file = file
        self._latest = self._previous = self._read(file) if file else ""

    def headers(self) -> dict[str, str]:
        if not self._file:
            return {}
        try:
            token = self._read(self._file)
        except InputError as error:
            raise DeciderError(str(error)) from error
        if token != self._latest:
            self._previous, self._latest = self._latest, token
        return {"authorization": f"Bearer {token}"}

    def hide(self, text: str) -> str:
        """Servers quote the tokens that they refuse."""
        if not self._file:
            return text
        return text.replace(self._latest, REDACTED).replace(self._previous, REDACTED)

    @staticmethod
    def _read(file: str) -> str:
        if not (match := _TOKEN.fullmatch(read(file))):
            raise InputError(f"{file} must hold one word of up to 8,000 ASCII characters.")
        return match[1].decode()


def tls_context(tls: Tls) -> ssl.SSLContext:
    """Trusts `ca_file` alone if there is one, and otherwise the system's authorities."""
    for name in filter(None, (tls.ca_file, tls.cert_file, tls.key_file)):
        read(name)  # OpenSSL does not say which file it can't read
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
    except ssl.SSLError as error:
        raise InputError(f"{tls.ca_file} holds no certificate in PEM form.") from error
    try:
        if tls.cert_file:
            # With no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except ssl.SSLError as error:
        raise InputError(
            f"{tls.cert_file} and {tls.key_file} are not a certificate and its unencrypted key,"
            " in PEM form."
        ) from error
    return context
