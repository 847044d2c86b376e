"""The client of each kind of decider. Only those that a policy uses are imported."""

from ebpf_agent.deciders.client import Client
from ebpf_agent.policy.decider_schema import Decider
lazy from ebpf_agent.deciders.agentguard import AgentguardClient
lazy from ebpf_agent.deciders.agentguard_http import AgentguardHttpClient
lazy from ebpf_agent.deciders.authzen import AuthzenClient
lazy from ebpf_agent.deciders.cedar import CedarClient
lazy from ebpf_agent.deciders.command import CommandClient


def make_client(config: Decider) -> Client:
    match config.kind:
        case "cedar":
            return CedarClient(config)
        case "agentguard":
            return AgentguardClient.configured(config)
        case "agentguard-http":
            return AgentguardHttpClient(config)
        case "authzen":
            return AuthzenClient(config)
        case "command":
            return CommandClient(config)
    raise AssertionError(config.kind)
