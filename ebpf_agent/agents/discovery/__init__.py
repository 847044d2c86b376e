"""Finds the agents that nobody registered."""

# The signatures and the fleet's merge serve commands that have no use for the daemon.
lazy from ebpf_agent.agents.discovery.finder import Discovery

__all__ = ["Discovery"]
