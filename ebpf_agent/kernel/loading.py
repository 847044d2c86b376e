"""Puts the chosen sensor into the kernel, and takes all of ours out."""

from collections.abc import Iterator
from contextlib import contextmanager

from ebpf_agent.agents import cgroups
from ebpf_agent.errors import Error
from ebpf_agent.kernel import bcc, core, host, pins
from ebpf_agent.kernel.bcc import state as bcc_state
from ebpf_agent.kernel.sensor import Sensor
from ebpf_agent.policy.model import Policy
lazy from ebpf_agent.kernel.bcc import fitness, sensor

_LEFT_OVER = (
    "agents may still be governed by {}. Keep that sensor, or run `ebpf-agent unload` first, "
    "which makes them ordinary processes."
)


def check_host(wanted: str) -> None:
    host.check_privileges()
    if wanted == bcc.NAME:
        fitness.check_kernel()
        fitness.check_library()
    else:
        host.check_kernel()
        host.check_library()


@contextmanager
def load(wanted: str, policy: Policy) -> Iterator[tuple[Sensor, pins.Notes]]:
    """`auto` never means bcc: every policy has `baseline`, which enforces, for anyone to run."""
    with pins.claim() as pinned:
        if wanted == bcc.NAME:
            if pinned.has_programs():
                raise Error(_LEFT_OVER.format("the lsm or fmod_ret sensor"))
            fitness.check_policy(policy)  # before the wait for the compiler
            with sensor.load(notes := bcc_state.open_notes()) as late:
                yield late, notes
        else:
            if bcc_state.has_agents():
                raise Error(_LEFT_OVER.format("the bcc sensor"))
            kind, facts = host.survey(wanted)
            host.check_preemption(kind, facts)
            with core.load(kind, facts, pinned) as loaded:
                yield loaded, pinned.notes


def unload() -> str:
    host.check_privileges()
    if pins.remove() | bcc_state.remove():
        cgroups.thaw_all()
        return "Unloaded. Any agent that still runs is now an ordinary process."
    return "Nothing was loaded."
