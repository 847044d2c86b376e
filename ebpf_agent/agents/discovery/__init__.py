"""Finds the agents that nobody registered."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ebpf_agent.agents.discovery.finder import Discovery

__all__ = ["Discovery"]


def __getattr__(name: str) -> object:
    """The signatures and the fleet's merge serve commands that have no use for the daemon."""
    if name != "Discovery":
        raise AttributeError(name)
    from ebpf_agent.agents.discovery.finder import Discovery

    return Discovery
