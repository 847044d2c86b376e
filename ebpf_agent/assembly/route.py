"""How to reach a gateway."""

from pathlib import Path

import grpc

from ebpf_agent.errors import InputError
from ebpf_agent.policy.decider_schema import Decider

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.use_local_subchannel_pool", 1),
]


def _read(path: str | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None


class Route:
    def __init__(self, config: Decider) -> None:
        self._config = config
        self.certificates = None
        if tls := config.tls:
            self.certificates = _read(tls.ca_file), _read(tls.key_file), _read(tls.cert_file)
            self._credentials = grpc.ssl_channel_credentials(*self.certificates)

    def channel(self) -> grpc.aio.Channel:
        if not (tls := self._config.tls):
            return grpc.aio.insecure_channel(self._config.address, _OPTIONS)
        name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
        return grpc.aio.secure_channel(self._config.address, self._credentials, _OPTIONS + name)

    def bearer(self) -> list[tuple[str, str]]:
        token = _read(self._config.token_file)
        return [("authorization", f"Bearer {token.decode('utf-8-sig').strip()}")] if token else []
