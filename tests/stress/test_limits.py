"""Input past a limit is refused quickly, by a daemon with little memory to spare."""

import json
import os
import time
from errno import EACCES
from pathlib import Path

import pytest

from bench.probe import DIRECTORY, Probe, enrolment
from ebpf_agent import abi
from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.errors import Error
from tests.kernel.harness import forked, read

SPARE_BYTES = 256 << 20
SECONDS = 30  # of an emulator, which is about 30 times slower


@pytest.fixture(autouse=True)
def capped(daemon):
    cap, used = daemon.cgroup / "memory.max", daemon.cgroup / "memory.current"
    cap.write_text(str(int(used.read_text()) + SPARE_BYTES))
    start = time.monotonic()
    yield
    cap.write_text("max")
    assert time.monotonic() - start < SECONDS
    assert "oom_kill 0" in (daemon.cgroup / "memory.events").read_text()
    daemon.confirm_enforcement()


def profiles(**more):
    return json.dumps({"version": 1, "profiles": more})


def rules(*conditions):
    listed = [{"id": f"r{n}", **each, "action": "deny"} for n, each in enumerate(conditions)]
    return profiles(p={"rules": listed})


def aliases():
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    return "version: 1\na0: &a0 [word]\n" + "".join(levels)


POLICIES = {
    "size": (lambda: "version: 1\n#" + "x" * (64 << 20), "4 MiB"),
    "aliases": (aliases, "4 MiB"),
    "nesting": (lambda: "version: " + "[" * 100_000 + "]" * 100_000, "nesting"),
    "profiles": (lambda: profiles(**{f"p{n}": {} for n in range(abi.MAX_PROFILES + 1)}), "256"),
    "rules": (lambda: rules(*[{"file": {"path": "/a"}}] * abi.MAX_RULES), "8,?191"),
    "pattern": (lambda: rules({"file": {"path": "/" + "a" * 100_000}}), "4,?095"),
    "states": (lambda: rules({"file": {"path": "/*a" + "?" * 40}}), "states|complex"),
}


@pytest.mark.parametrize("limit", POLICIES)
def test_a_policy(daemon, limit):
    text, message = POLICIES[limit]
    with pytest.raises(Error, match=message):
        daemon.load(text())


def test_a_request_to_the_api(daemon):
    with pytest.raises(Error):
        daemon.call("kill", "x" * (64 << 20))


def test_a_request_to_enrol():
    with pytest.raises(Error):
        forked(lambda: enrol("x" * (16 << 20), "allow"))


def test_the_depth_of_sub_agents():
    with Probe("allow", depth=abi.MAX_LINEAGE) as deepest, pytest.raises(PermissionError):
        deepest.do("enrol", enrolment("deeper", "allow"))


def test_the_length_of_a_path(daemon):
    def descend():
        os.chdir(DIRECTORY)
        for _ in range(100):
            Path("d" * 200).mkdir()
            os.chdir("d" * 200)
        depths = os.open(".", os.O_PATH)
        os.chdir(DIRECTORY)
        enrol("deep", "allow")
        os.fchdir(depths)
        return read(".")

    assert forked(descend) == EACCES
    assert daemon.events(rule="unresolved")
