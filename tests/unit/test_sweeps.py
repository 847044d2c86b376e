"""Telling without a scan that no instance has ended. The processes are real, and the tags not."""

import os
import resource
import subprocess
from pathlib import Path

import pytest

from ebpf_agent import abi
from ebpf_agent.agents.instance import Origin, derive
from ebpf_agent.agents.registry import Registry
from ebpf_agent.agents.witnesses import Witnesses
from ebpf_agent.api.backend import Enrolment
from ebpf_agent.kernel.bcc.state import FileNotes


class Host:
    """The part of a sensor that lists processes."""

    def __init__(self, directory):
        self.running, self.scans = {}, 0
        self.registry = Registry(self, FileNotes(directory))
        self.witnesses = Witnesses(self.registry)

    def members(self):
        self.scans += 1
        return [abi.Member(number, each.pid, each.pid) for each, number in self.running.items()]

    def tag(self, pidfd):
        pid = Path(f"/proc/self/fdinfo/{pidfd}").read_text().partition("Pid:")[2].split()[0]
        return abi.Tag(birth=int(pid))

    def forks(self, number):
        return 0

    def free(self, number):
        pass

    def add(self, number, parent=None):
        origin = Origin(number, str(number), 0, "root", 0, None, 0, 0, None)
        above = self.registry.instances.get(parent)
        self.registry.update(derive(Enrolment("a"), origin, above, 0))

    def start(self, number):
        self.running[process := subprocess.Popen(["sleep", "60"])] = number
        return process

    def end(self, process):
        process.kill()
        process.wait()
        del self.running[process]

    def sweep(self):
        """The numbers that have ended, or None if there was no need to look."""
        if self.witnesses.vouch_for_all():
            return None
        self.registry.remove(finished := self.registry.finished())
        self.witnesses.appoint()
        return [each.number for each in finished]


@pytest.fixture
def host(tmp_path):
    yield (host := Host(tmp_path))
    for process in list(host.running):
        host.end(process)


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def test_nothing_is_scanned_until_a_witness_exits(host):
    before = descriptors()
    host.add(1)
    both = [host.start(1), host.start(1)]
    assert host.sweep() == []
    scans = host.scans
    assert (host.sweep(), host.sweep(), host.scans) == (None, None, scans)
    host.end(both[0])
    host.sweep()
    assert (host.sweep(), list(host.registry.instances)) == (None, [1])
    host.end(both[1])
    assert (host.sweep(), host.sweep(), descriptors()) == ([1], None, before)


def test_a_sub_agent_is_its_parents_witness(host):
    host.add(1)
    host.add(2, parent=1)
    child = host.start(2)
    assert (host.sweep(), host.sweep()) == ([], None)
    host.end(child)
    assert host.sweep() == [2, 1]


def test_an_instance_that_ends_before_it_has_a_witness(host):
    host.sweep()
    host.add(1)
    assert host.sweep() == [1]
    host.add(2)
    host.witnesses.appoint()
    assert host.sweep() == [2]


def test_scans_go_on_when_descriptors_are_scarce(host, monkeypatch):
    host.add(1)
    process = host.start(1)
    os.close(lowest := os.dup(0))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2 * lowest, 2 * lowest))
    before = descriptors()
    assert (host.sweep(), host.sweep(), descriptors()) == ([], [], before)
    host.end(process)
    assert host.sweep() == [1]
