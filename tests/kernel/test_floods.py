"""More records than the ring holds."""

from errno import EACCES

from ebpf_agent import abi
from tests.kernel.harness import deny_file, make, read
from tests.kernel.test_discovery import stopped

LENGTH = 3500
FLOOD = abi.RING_SIZE // LENGTH + 100


def total(events):
    return sum(each["count"] for each in events)


def test_a_flood_is_counted_and_hides_no_other_agents_violation(daemon, tmp):
    noise, key = make(tmp.joinpath(*["d" * 249] * (LENGTH // 250))), make(tmp / "key")
    daemon.rules(deny_file(key), deny_file(f"{tmp}/d*/**", action="flag"))

    def flood():
        return {read(noise) for _ in range(FLOOD)}, read(key)

    def offend():
        return {read(key) for _ in range(700)}  # twice that is more than one share

    with (
        daemon.agent(flood, flood, id="noisy") as noisy,
        daemon.agent(offend, offend, id="quiet") as quiet,
    ):
        before = daemon.call("status").events_lost
        for _ in range(2):
            with stopped(daemon):
                assert noisy.step() == ({0}, EACCES)
                assert quiet.step() == {EACCES}
            lost = daemon.call("status").events_lost - before
    assert total(daemon.events(agent="quiet", target=key)) == 1400
    assert total(daemon.events(op="gap")) == lost > 0
    assert total(daemon.events(op="read")) + lost == 2 * (FLOOD + 1) + 1400
