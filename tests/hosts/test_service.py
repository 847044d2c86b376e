"""The unit: all that the daemon does still works under it, and systemd looks after the daemon."""

import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from errno import EACCES, ECONNRESET
from pathlib import Path

import pytest

from ebpf_agent import paths
from ebpf_agent.deciders.holds import _CROWD as CROWD
from ebpf_agent.kernel import pins
from tests.hosts.machine import UNITS, define, sh, show, systemctl
from tests.kernel.harness import ALICE, attempt, deny_file, make, read, until
from tests.kernel.test_approvals import ask_first, call, waiting
from tests.kernel.test_ask import parked

SANDBOX = """
DynamicUser=yes
PrivateTmp=yes
PrivateDevices=yes
PrivateNetwork=yes
ProtectHome=yes
ProtectKernelTunables=yes
ProtectControlGroups=yes
ProtectProc=invisible
StateDirectory=bot
SystemCallFilter=@system-service
"""
DECIDER = """
import json, os, sys
for line in sys.stdin:
    verdict = "ALLOW" if os.getuid() == 65534 else "BLOCK"
    print(json.dumps({"id": json.loads(line)["id"], "verdict": verdict}), flush=True)
"""


def bots_policy(key):
    profile = {"extends": "baseline", "rules": [{"id": "key", **deny_file(str(key))}]}
    selector = {"id": "bot", "profile": "bot", "match": {"unit": "bot-*.service"}}
    return json.dumps({"version": 1, "profiles": {"bot": profile}, "agents": [selector]})


def reader(key, more=""):
    """A service whose first act is to read the key. Its exit status says whether it could."""
    return f"[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/usr/bin/cat {key}\n{more}"


def test_it_is_confined_and_sees_the_hosts_mounts(daemon):
    process = Path(f"/proc/{daemon.pid}")
    status = dict(line.split(":\t") for line in (process / "status").read_text().splitlines())
    assert (status["Seccomp"], status["NoNewPrivs"]) == ("2", "1")
    assert int(status["CapBnd"], 16).bit_count() == 13
    assert (process / "ns/mnt").samefile("/proc/1/ns/mnt")
    sh("systemd-analyze", "security", "--threshold=60", "ebpf-agent")


def test_any_user_can_run_an_agent(daemon, tmp):
    key = make("/home/alice/.ssh/id_ed25519")
    command = ["/usr/local/bin/ebpf-agent", "run", "--id", "coder", "--", "cat", key]
    assert sh(*command, user=ALICE, cwd=tmp, check=False).returncode == 1
    assert [violation[:3] for violation in daemon.violations()] == [("read", str(key), "deny")]


@pytest.mark.parametrize(
    ("name", "settings"), [("plain", ""), ("sandboxed", SANDBOX)], ids=["plain", "sandboxed"]
)
def test_a_unit_is_governed_from_its_first_instruction(daemon, tmp, name, settings):
    key, unit = make(tmp / "key"), f"bot-{name}.service"
    daemon.load(bots_policy(key))
    # systemd itself opens the key, in the unit's cgroup, as it sets the service up.
    define(unit, reader(key, f"StandardInput=file:{key}\n{settings}"))
    define(f"other-{unit}", reader(key, settings))
    systemctl("start", unit, f"other-{unit}", check=False)
    assert [show(each, "ExecMainStatus") for each in (unit, f"other-{unit}")] == ["1", "0"]
    assert show(f"other-{unit}", "ActiveState") == "active"
    assert daemon.violations() == [("read", str(key), "deny", "key")]
    start, first, *_ = (each for each in daemon.events(agent="bot") if each["op"] != "end")
    assert (start["op"], first["op"], first["target"]) == ("start", "exec", "/usr/bin/cat")


def test_a_unit_can_be_frozen_thawed_and_stopped(daemon, tmp):
    daemon.load(bots_policy(tmp / "key"))
    define("bot-idle.service", f"[Service]\nType=exec\nExecStart=/usr/bin/sleep 600\n{SANDBOX}")
    systemctl("start", "bot-idle")
    group = Path("/sys/fs/cgroup/system.slice/bot-idle.service")
    assert daemon.call("freeze", "bot").processes == 1
    systemctl("daemon-reload")
    assert "frozen 1" in (group / "ebpf-agent-frozen/cgroup.events").read_text()
    daemon.call("thaw", "bot")
    assert (group / "cgroup.procs").read_text().split() == [show("bot-idle", "MainPID")]
    daemon.call("freeze", "bot")
    systemctl("stop", "bot-idle")
    until(lambda: not group.exists())


def test_held_threads_are_parked_until_a_person_answers(daemon, tmp):
    def crowd():
        with ThreadPoolExecutor(CROWD) as threads:
            return set(threads.map(read, [key] * CROWD))

    key = make(tmp / "key")
    ask_first(daemon, {"file": {"path": key}})
    with daemon.agent(crowd, crowd, uid=ALICE) as agent:
        for answer, detail, result in ("reject", "No.", EACCES), ("approve", 60, 0):
            agent.start_step()
            request = waiting(CROWD)
            until(lambda: parked(agent.pid) == CROWD)
            assert os.getpriority(os.PRIO_PROCESS, daemon.pid) < 0
            call(answer, request.id, detail)
            assert agent.result() == {result}


def test_a_decider_can_drop_root(daemon, tmp):
    key = make(tmp / "key")
    command = ["/usr/bin/setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    command += [Path(sys.executable).resolve(), "-IS", make(tmp / "decider.py", DECIDER, 0o644)]
    daemon.profiles(
        test={"rules": [{"id": "key", "file": {"path": key}, "action": "ask", "decider": "own"}]},
        deciders={"own": {"kind": "command", "command": command, "timeout": "30s"}},
    )
    assert daemon.run(lambda: read(key)) == 0


def test_a_new_rule_closes_an_open_connection(daemon):
    daemon.rules()
    with socket.create_server(("127.0.0.1", 0)) as server:
        address, held = server.getsockname(), []
        steps = lambda: held.append(socket.create_connection(address)), lambda: None
        with daemon.agent(*steps, uid=ALICE) as agent:
            agent.step()
            with server.accept()[0] as peer:
                daemon.rules({"connect": {"port": address[1]}, "action": "deny"})
                peer.setblocking(False)
                assert attempt(peer.recv, 1) == ECONNRESET


def test_reload_waits_for_the_policy_and_fails_on_a_bad_one(daemon, tmp):
    key, pid = make(tmp / "key"), daemon.pid
    daemon.rules(deny_file(tmp / "link"))
    good = daemon.policy_file.read_text()
    (tmp / "link").symlink_to(key)  # which only a reload notices
    with daemon.agent(*[lambda: read(key)] * 3) as agent:
        assert agent.step() == 0
        systemctl("reload", "ebpf-agent")
        assert agent.step() == EACCES
        daemon.policy_file.write_text("version: one\n")
        assert systemctl("reload", "ebpf-agent", check=False).returncode
        assert (agent.step(), daemon.pid) == (EACCES, pid)
    daemon.load(good)


def test_neither_a_restart_nor_the_watchdog_leaves_a_gap(daemon, tmp):
    with daemon.never_lapsing(tmp):
        sockets = paths.RUN_DIR.stat().st_ino
        assert daemon.show("WatchdogUSec") == "30s"
        impatience = define("ebpf-agent.service.d/test.conf", "[Service]\nWatchdogSec=6s\n")
        systemctl("restart", "ebpf-agent")
        hung = daemon.call("status").pid  # at once, since `restart` waits for readiness
        impatience.unlink()
        systemctl("daemon-reload")
        first = daemon.show("WatchdogTimestampMonotonic")
        until(lambda: daemon.show("WatchdogTimestampMonotonic") != first)
        assert daemon.pid == hung
        os.kill(hung, signal.SIGSTOP)
        until(lambda: not Path(f"/proc/{hung}").exists())
        until(lambda: daemon.show("SubState") == "running" and daemon.pid != hung)
        assert daemon.show("NRestarts") == "1"
        assert paths.RUN_DIR.stat().st_ino == sockets
    journal = sh("journalctl", "--unit=ebpf-agent").stdout
    assert "Watchdog timeout" in journal and "Fatal Python error: Aborted" in journal


def test_services_wait_for_it_at_boot(daemon, tmp):
    """Empties the kernel, and has systemd start all that follows sysinit.target."""

    def boot():
        systemctl("stop", "basic.target", "ebpf-agent", "bot-early", "bot-strict")
        pins.remove()
        systemctl("start", "basic.target", "bot-early", "bot-strict", check=False)
        assert show("basic.target", "ActiveState") == "active"

    key = make(tmp / "key")
    make(UNITS / "bot-early.service", reader(key), 0o644)
    strict = "[Unit]\nAssertPathExistsGlob=/sys/fs/bpf/ebpf-agent/programs-*\n"
    define("bot-strict.service", strict + reader(key))

    # A daemon that can't start holds up nothing but the services that ask for that.
    daemon.policy_file.write_text("version: one\n")
    boot()
    assert [show("bot-early", "ActiveState"), show("bot-strict", "AssertResult")] == [
        "active",
        "no",
    ]

    daemon.policy_file.write_text(bots_policy(key))
    boot()
    assert daemon.violations()[-2:] == [("read", str(key), "deny", "key")] * 2
    assert [show(each, "ExecMainStatus") for each in ("bot-early", "bot-strict")] == ["1", "1"]
