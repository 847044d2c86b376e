import textwrap

import pytest

from ebpf_agent.policy import walker
from ebpf_agent.policy.compiler import compile_policy
from ebpf_agent.policy.loader import load


class Loaded:
    def __init__(self, path, **options):
        self.policy = load(path, **options)
        self.numbers = {name: 3 * n % 256 for n, name in enumerate(self.policy.profiles)}
        self.compiled = compile_policy(self.policy, self.numbers)

    def check(self, op, target, *args, profile="p", **options):
        return walker.check(self.compiled, profile, op, str(target), args, **options)

    def rule(self, *operation, **options):
        """Return the id of the rule that decides an operation."""
        rule = self.check(*operation, **options).rule
        return rule and rule.id


@pytest.fixture
def policy(tmp_path):
    """Loads and compiles the text of a policy file."""

    def make(text, **options):
        path = tmp_path / "policy.yaml"
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return Loaded(path, **options)

    return make


@pytest.fixture
def rules(policy):
    """Makes the profile `p` from the insides of rules, which get the ids r0, r1 and so on.

    The first rule is on line 5.
    """

    def make(*bodies, **settings):
        lines = ["version: 1", "profiles:", "  p:", "    rules:"]
        lines += [f"      - {{id: r{n}, {body}}}" for n, body in enumerate(bodies)]
        lines += [f"    {key}: {value}" for key, value in settings.items()]
        lines += ["deciders: {gate: {kind: agentguard, address: '127.0.0.1:9443'}}"]
        return policy("\n".join(lines))

    return make
