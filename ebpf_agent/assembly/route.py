"""How to reach a gateway."""

from ebpf_agent.assembly.methods import TOKEN_HEADER
from ebpf_agent.deciders import files
from ebpf_agent.deciders.channels import Dialler
from ebpf_agent.policy.decider_schema import Decider


class Route(Dialler):
    def __init__(self, config: Decider) -> None:
        super().__init__(config.address, tls := config.tls)
        self.token = files.Token(config.token_file)
        names = (tls.ca_file, tls.cert_file) if tls else ()
        self.certificates = [files.read(name) for name in names if name]

    def metadata(self, credential_token: str = "") -> tuple[tuple[str, str], ...]:
        """For the daemon's own calls, and never for those that it relays."""
        own = {TOKEN_HEADER: credential_token} if credential_token else {}
        return tuple((own | self.token.headers()).items())
