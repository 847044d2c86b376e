"""Warnings about a policy that loads, but may not do what its author expects."""

from collections.abc import Iterator

from ebpf_agent.abi import Op
from ebpf_agent.policy.model import Policy


def warnings(policy: Policy) -> Iterator[str]:
    for layer in policy.layers.values():
        if any(Op.CONNECT in default.ops and default.refuses for default in layer.defaults):
            continue
        for info in (rule.info for rule in layer.rules if rule.hosts and rule.refuses):
            yield (
                f"{info.file}:{info.line}: warning: denying a host can't be complete, since an "
                "address can be had without DNS; set default: {connect: deny} and allow the hosts "
                f"that are needed (in rule {info.id!r})"
            )
