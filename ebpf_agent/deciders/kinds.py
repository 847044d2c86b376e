"""The client of each kind of decider. Only those that a policy uses are imported."""

from ebpf_agent.deciders.client import Client
from ebpf_agent.policy.decider_schema import Decider


def make_client(config: Decider) -> Client:
    match config.kind:
        case "cedar":
            from ebpf_agent.deciders.cedar import CedarClient

            return CedarClient(config)
        case "agentguard":
            from ebpf_agent.deciders.agentguard import AgentguardClient

            return AgentguardClient.configured(config)
        case "agentguard-http":
            from ebpf_agent.deciders.agentguard_http import AgentguardHttpClient

            return AgentguardHttpClient(config)
        case "authzen":
            from ebpf_agent.deciders.authzen import AuthzenClient

            return AuthzenClient(config)
        case "command":
            from ebpf_agent.deciders.command import CommandClient

            return CommandClient(config)
    raise AssertionError(config.kind)
