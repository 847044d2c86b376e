"""The daemon among a host's other processes and namespaces, and over time."""

import os
import re
import subprocess
import sys
from errno import EACCES
from pathlib import Path

import psutil
import pytest

from ebpf_agent.kernel import pins
from tests.kernel import linux
from tests.kernel.harness import ALICE, Daemon, deny_file, make, read, until


@pytest.mark.slow
def test_short_agents_leave_nothing_behind(daemon):
    daemon.rules()
    process = psutil.Process(daemon.process.pid)

    def churn(count):
        for _ in range(count):
            assert daemon.run(lambda: os.system("/bin/true")) == 0
        until(lambda: not daemon.call("agents"))
        daemon.call("reload")  # which gives free memory back, so that only what is kept counts
        memory = process.memory_info()
        pinned = {re.sub(r"policy-\d+", "policy", str(path)) for path in pins.DIRECTORY.rglob("*")}
        return memory.rss - memory.shared, process.num_fds(), pinned

    memory, descriptors, pinned = churn(50)
    later_memory, later_descriptors, later_pinned = churn(200)
    assert later_pinned == pinned
    assert later_descriptors <= descriptors + 8  # API connections that are still closing
    assert later_memory - memory < 2 << 20  # SQLite's page cache is still filling


def test_an_io_uring_worker_older_than_register_is_governed(daemon, tmp, probe):
    key, note = make(tmp / "key"), make(tmp / "note")
    daemon.rules(deny_file(key))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([probe("worker")], text=True, **pipes) as process:

        def worker_opens(path):
            print(path, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        def threads():
            return {thread.id for thread in psutil.Process(process.pid).threads()}

        assert worker_opens(key) == 0
        older = threads()
        daemon.call("register", pid=process.pid, id="adopted", profile="test")
        assert [worker_opens(key), worker_opens(note)] == [EACCES, 0]
        assert threads() == older and len(older) == 2
    assert daemon.violations() == [("read", str(key), "deny", "r0")]


def test_a_visitor_to_an_agents_namespaces_and_cgroup_is_no_agent(daemon, tmp):
    key, cgroup = make(tmp / "key"), Path("/sys/fs/cgroup", tmp.name)
    cgroup.mkdir()
    daemon.rules(deny_file(key))
    with daemon.agent(linux.enter_sandbox, lambda: read(key), uid=ALICE) as agent:
        (cgroup / "cgroup.procs").write_text(str(agent.pid))
        agent.step()
        visit = f"echo $$ > {cgroup}/cgroup.procs; nsenter -t {agent.pid} --user --mount cat {key}"
        assert subprocess.check_output(["sh", "-ec", visit]) == b"content"
        assert agent.step() == EACCES
        assert [event["pid"] for event in daemon.events(target=key)] == [agent.pid]
        assert not daemon.events(op="exec")
    cgroup.rmdir()


def govern_from_here(directory):
    """Runs as process 1 of new pid and mount namespaces."""
    linux.call("umount2", "/sys/kernel/security", 0)
    key, note, daemon = make(directory / "key"), make(directory / "note"), Daemon(directory)
    daemon.start()
    daemon.rules(deny_file(key))
    with daemon.agent(lambda: (read(key), read(note))) as agent:
        assert agent.step() == (EACCES, 0)
        [event] = daemon.events(target=key)
        assert (event["pid"], event["ppid"]) == (agent.pid, 1), event
        assert daemon.call("kill", "tester").processes == 1
    print(daemon.call("status").sensor)
    assert daemon.stop() == 0


@pytest.mark.slow
def test_the_daemon_needs_neither_securityfs_nor_the_first_pid_namespace(daemon, tmp):
    assert daemon.stop() == 0
    code = f"from tests.kernel.test_hosting import *; govern_from_here(Path('{tmp}'))"
    command = ["unshare", "--pid", "--kill-child", "--mount-proc", sys.executable, "-c", code]
    assert subprocess.check_output(command, text=True).strip() == os.environ["EXPECTED_SENSOR"]
