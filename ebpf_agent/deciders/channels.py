"""How the daemon dials a gRPC server."""

import ssl

import grpc

from ebpf_agent.deciders import files
from ebpf_agent.policy.decider_schema import Tls

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    # By default gRPC backs off for up to two minutes, and shares that wait among channels.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.use_local_subchannel_pool", 1),
)


class Dialler:
    def __init__(self, address: str, tls: Tls | None) -> None:
        """Raises `InputError` for a file that won't do."""
        self._address = address
        self._credentials = _credentials(tls) if tls else None
        self._options: list[tuple[str, object]] = [*_OPTIONS]
        if tls and tls.server_name:
            self._options.append(("grpc.ssl_target_name_override", tls.server_name))

    def channel(self) -> grpc.aio.Channel:
        """With a connection of its own."""
        if self._credentials:
            return grpc.aio.secure_channel(self._address, self._credentials, self._options)
        return grpc.aio.insecure_channel(self._address, self._options)


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    files.tls_context(tls)  # gRPC would accept bad files, and then fail each handshake
    names = tls.ca_file or ssl.get_default_verify_paths().cafile, tls.key_file, tls.cert_file
    return grpc.ssl_channel_credentials(*(files.read(name) if name else None for name in names))
