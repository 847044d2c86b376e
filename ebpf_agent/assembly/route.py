"""How to reach a gateway."""

import grpc

from ebpf_agent.assembly.methods import TOKEN_HEADER
from ebpf_agent.deciders import files
from ebpf_agent.deciders.agentguard import _CHANNEL_OPTIONS, _credentials
from ebpf_agent.policy.decider_schema import Decider


class Route:
    def __init__(self, config: Decider) -> None:
        """Raises `InputError` for a file that won't do."""
        self._address, tls = config.address, config.tls
        self.token = files.Token(config.token_file)
        self._credentials = _credentials(tls) if tls else None
        names = (tls.ca_file, tls.cert_file) if tls else ()
        self.certificates = [files.read(name) for name in names if name]
        self._options: list[tuple[str, object]] = [*_CHANNEL_OPTIONS]
        if tls and tls.server_name:
            self._options.append(("grpc.ssl_target_name_override", tls.server_name))

    def channel(self) -> grpc.aio.Channel:
        """With a connection of its own."""
        if self._credentials:
            return grpc.aio.secure_channel(self._address, self._credentials, self._options)
        return grpc.aio.insecure_channel(self._address, self._options)

    def metadata(self, credential_token: str = "") -> tuple[tuple[str, str], ...]:
        """For the daemon's own calls, and never for those that it relays."""
        own = {TOKEN_HEADER: credential_token} if credential_token else {}
        return tuple((own | self.token.headers()).items())
