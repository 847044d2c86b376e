"""Many events, processes and agents."""

from pathlib import Path

import pytest

from bench.daemon import FILES
from bench.probe import Probe, enrolment
from ebpf_agent.kernel import pins
from tests.kernel.harness import until


def test_a_burst_larger_than_the_ring_loses_nothing(daemon, scaled):
    count = scaled(100_000)
    files = f"{FILES}/{'x' * 100}%06d", 0, count
    with Probe() as helper, Probe("flag") as agent:
        helper.do("prepare", *files)
        before = daemon.call("status")
        daemon.reset_peak()
        agent.do("open", *files)
        daemon.settle()
        after = daemon.call("status")
    assert after.events_lost == before.events_lost
    assert after.events - before.events >= count
    assert daemon.megabytes("VmHWM") <= 120


def footprint(daemon):
    """Once every agent that has ended is forgotten."""
    until(lambda: daemon.call("status").agents <= 1)
    daemon.settle()
    return {
        "resident MB": daemon.megabytes(),
        "kernel MB": daemon.kernel_megabytes(),
        "descriptors": len(list(Path(f"/proc/{daemon.process.pid}/fd").iterdir())),
        "notes": len(list(Path(pins.DIRECTORY, "notes").iterdir())),
    }


def assert_flat(daemon, fifth):
    """The first fifth of the load fills the caches, and the rest must add nothing."""
    lost = daemon.call("status").events_lost
    fifth(0)
    before = footprint(daemon)
    for number in range(1, 5):
        fifth(number)
    after = footprint(daemon)
    print(before, after)
    noise = {"resident MB": 3, "kernel MB": 1, "descriptors": 4, "notes": 0}
    assert not [name for name in noise if after[name] > before[name] + noise[name]]
    assert daemon.call("status").events_lost == lost


def test_short_processes_leave_nothing_behind(daemon, scaled):
    # Discovery keeps a trail of each child of an interpreter.
    with Probe(name="python") as agent:
        agent.do("enrol", enrolment("parent", "allow"))

        def fifth(_):
            agent.do("fork", count=scaled(18_000))
            agent.do("spawn", count=scaled(2_000))

        assert_flat(daemon, fifth)


def test_short_agents_leave_nothing_behind(daemon, scaled):
    count, request = scaled(2_000), enrolment("short-%d", "allow")
    with Probe() as parent:
        assert_flat(daemon, lambda number: parent.do("short-agent", request, number * count, count))


def cpu_time(daemon, work):
    before = (daemon.settle(), daemon.cpu_time())[1]
    work()
    daemon.settle()
    return daemon.cpu_time() - before


def reload(daemon, size):
    return cpu_time(daemon, lambda: daemon.set_rules(size))


def store(daemon, size):
    files = f"{FILES}/stored-%06d", 0, size
    with Probe() as helper, Probe("flag") as agent:
        helper.do("prepare", *files)
        return cpu_time(daemon, lambda: agent.do("open", *files))


def enrol_and_list(daemon, size):
    def work():
        parent.do("lasting-agent", enrolment("idler-%d", "allow"), count=size)
        assert len(daemon.call("agents")) >= size

    with Probe() as parent:
        used = cpu_time(daemon, work)
    until(lambda: not daemon.call("status").agents)
    return used


def open_path(daemon, size):
    path = FILES + "/directory" * (size // 10) + "/%04d"
    with Probe() as helper, Probe("allow") as agent:
        helper.do("prepare", path, 0, 500)
        return agent.do("open", path, 0, 500).elapsed


@pytest.mark.parametrize(
    ("cost", "usual"), [(reload, 100), (store, 1000), (enrol_and_list, 100), (open_path, 300)]
)
def test_ten_times_the_size_costs_ten_times_the_time(daemon, cost, usual):
    ratio = cost(daemon, 10 * usual) / cost(daemon, usual)
    print(f"{cost.__name__}: {ratio:.1f} times")
    assert ratio < 15  # an emulator's clock is that rough, and a square would give 100
