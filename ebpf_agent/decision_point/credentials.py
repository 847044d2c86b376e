"""Bearer tokens and TLS."""

import hashlib
import hmac
import re
import ssl
from pathlib import Path

from ebpf_agent.decision_point.files import read_text
from ebpf_agent.errors import InputError


class Tokens:
    def __init__(self, path: Path) -> None:
        self._digests: list[bytes] = []
        for number, line in enumerate(read_text(path).splitlines(), 1):
            token = line.strip()
            if not token or token.startswith("#"):
                continue
            if not re.fullmatch(r"[!-~]+", token):
                raise InputError(f"{path}:{number}: a token is ASCII text without spaces.")
            self._digests.append(_digest(token))
        if not self._digests:
            raise InputError(f"{path} holds no token. Write one on each line.")

    def accept(self, authorization: str) -> bool:
        """Compares digests, and all of them, so that the time tells nothing of any token."""
        scheme, _, token = authorization.partition(" ")
        offered = _digest(token.strip())
        matches = sum(hmac.compare_digest(offered, known) for known in self._digests)
        return matches > 0 and scheme.lower() == "bearer"


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def tls_context(certificate: Path, key: Path, client_ca: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Clients that offer both get HTTP/1.1, which leaves HTTP/2 to gRPC.
    context.set_alpn_protocols(["http/1.1", "h2"])
    # A resumed session would outlive a change of the clients' CA.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    try:
        context.load_cert_chain(certificate, key, password="")  # or OpenSSL would prompt
    except OSError as error:
        raise InputError(
            f"Can't use {certificate} with {key}: {error.strerror}."
            " Give a PEM certificate and its unencrypted key."
        ) from error
    if client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(client_ca)
        except OSError as error:
            raise InputError(f"Can't use {client_ca} as a CA: {error.strerror}.") from error
    return context
