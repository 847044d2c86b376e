"""The bcc sensor, with real system calls."""

import ctypes
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.errors import Error
from tests.kernel.harness import (
    ALICE,
    Died,
    Process,
    attempt,
    cli,
    deny_file,
    forked,
    make,
    read,
    spawn,
    until,
    write,
)

# ruff: noqa: PTH101, PTH102, PTH104, PTH211

pytestmark = pytest.mark.slow

KILLED = Died(signal.SIGKILL)


def lingering(step):
    """Stays to be killed."""
    return lambda: (step(), time.sleep(20))


def connect(address, family=socket.AF_INET):
    with socket.socket(family) as sock:
        return attempt(sock.connect, address)


def targets(daemon, op):
    return [event["target"] for event in daemon.events(op=op)]


def test_status_says_what_it_is_and_the_daemon_holds_no_compiler(daemon):
    done = cli("status")
    assert done.returncode == 0
    assert "bcc (after the fact)" in done.stdout and "discovers no agents" in done.stdout
    mapped = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    assert not any(library in mapped for library in ("libbpf", "libbcc", "LLVM"))
    done = cli("inventory")
    assert done.returncode and "discovers no agents" in done.stderr


def test_a_denial_becomes_a_kill_and_spares_bystanders(daemon, tmp):
    secret = make(tmp / "secret")
    (tmp / "link").symlink_to(secret)
    os.link(secret, tmp / "hard")
    daemon.rules(deny_file(secret))
    with Process(lambda: read(secret), lambda: "alive") as bystander:
        assert bystander.step() == 0
        assert daemon.run(lambda: read(make(tmp / "plain"))) == 0
        for name in "secret", "link", "hard":
            assert daemon.run(lingering(lambda: read(tmp / name)), uid=ALICE) == KILLED  # noqa: B023
        assert bystander.step() == "alive"
    assert daemon.violations() == [
        ("read", str(tmp / name), "kill", "r0") for name in ("secret", "secret", "hard")
    ]
    event = daemon.events(verdict="kill")[0]
    assert (event["agent"], event["uid"], event["ppid"]) == ("tester@alice", ALICE, os.getpid())
    assert event["program"] == os.path.realpath("/proc/self/exe")
    assert "already happened" in event["reason"]
    assert all(each["after_the_fact"] for each in daemon.events(agent="tester@alice"))


def test_an_offender_that_has_exited_is_flagged(daemon, tmp):
    secret = make(tmp / "secret")
    daemon.rules(deny_file(secret))
    with daemon.agent(lambda: spawn("cat", secret), lambda: "alive") as agent:
        daemon.process.send_signal(signal.SIGSTOP)
        assert agent.step() == 0
        daemon.process.send_signal(signal.SIGCONT)
        [event] = daemon.events(rule="r0")
        assert (event["verdict"], event["program"]) == ("flag", "/usr/bin/cat")
        assert "had exited" in event["reason"] and agent.step() == "alive"


def test_ask_kills_and_an_observing_profile_only_records(daemon, tmp):
    secret = make(tmp / "secret")
    rules = [{"id": "r0", "file": {"path": secret}, "action": "ask"}]
    watch = {"mode": "observe", "rules": [{"id": "r1", **deny_file(secret)}]}
    daemon.profiles(test={"rules": rules}, watch=watch)
    assert daemon.run(lingering(lambda: read(secret))) == KILLED
    with daemon.agent(lambda: read(secret), lambda: "alive", profile="watch") as agent:
        agent.step()
        assert len(daemon.events(rule="r1", verdict="deny", enforced=False)) == 1
        assert agent.step() == "alive"


def test_programs_scripts_and_arguments(daemon, tmp):
    script = make(tmp / "deploy", "#!/bin/sh\nexec sleep 20\n", 0o755)
    daemon.rules(
        {"exec": {"program": script, "args": ["prod"]}, "action": "deny"},
        {"exec": {"program": "**/sleep", "args": ["600"]}, "action": "deny"},
    )
    assert daemon.run(lambda: spawn("sleep", "0", cwd=tmp)) == 0
    [event] = daemon.events(op="exec")
    assert (event["target"], event["args"]) == ("/usr/bin/sleep", ["sleep", "0"])
    assert (event["cwd"], event["program"]) == (str(tmp), os.path.realpath("/proc/self/exe"))
    assert daemon.run(lambda: spawn("./deploy", "prod", cwd=tmp)) == -signal.SIGKILL
    assert daemon.run(lambda: spawn("sleep", *["0"] * 20000, "600")) == -signal.SIGKILL
    assert daemon.violations() == [
        ("exec", str(script), "kill", "r0"),
        ("exec", "/usr/bin/sleep", "kill", "r1"),
    ]


def test_each_kind_of_write_is_named_by_its_real_path(daemon, tmp):
    real = tmp / "real"
    for name in "unlink", "chmod", "fchown", "truncate", "from":
        make(real / name)
    (tmp / "link").symlink_to("real")
    daemon.rules()

    def work():
        os.chdir(tmp)
        write("link/create")
        os.mkdir("link/mkdir")
        os.unlink("unlink", dir_fd=os.open("link", os.O_PATH))
        os.chmod(tmp / "link/chmod", 0o600)
        os.fchown(os.open("link/fchown", os.O_RDONLY), 1, 1)
        os.truncate("link/../real/truncate", 0)
        os.symlink("nowhere", "link/symlink")
        os.rename("link/from", "link/to")
        attempt(os.unlink, "link/absent")

    daemon.run(work)
    names = "create", "mkdir", "unlink", "chmod", "fchown", "truncate", "symlink", "to", "from"
    assert targets(daemon, "write") == [str(real / name) for name in names]


def test_a_rename_out_of_a_rules_reach(daemon, tmp):
    first, second = make(tmp / "keys/first"), tmp / "keys/second"
    daemon.rules(deny_file(tmp / "keys/*", access="read"))
    daemon.run(lambda: os.rename(first, second))
    assert daemon.run(lingering(lambda: os.rename(second, tmp / "out"))) == KILLED
    assert daemon.violations() == [("write", str(tmp / "out"), "kill", "r0")]


def test_sockets(daemon, tmp):
    daemon.rules({"connect": {"address": "127.0.0.1", "port": 9}, "action": "deny"})

    def work():
        with socket.create_server(("127.0.0.1", 0)) as server:
            connect(address := server.getsockname())
        connect(("::1", 7), socket.AF_INET6)
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.bind(("127.0.0.1", 5300))
            sock.sendto(b".", ("127.0.0.1", 0x1234))
            sock.sendmsg([b"."], [], 0, ("127.0.0.1", 0x1235))
        with socket.create_server(str(tmp / "sock"), family=socket.AF_UNIX):
            connect(str(tmp / "sock"), socket.AF_UNIX)
        return f"127.0.0.1:{address[1]}"

    server, unix = daemon.run(work), str(tmp / "sock")
    assert targets(daemon, "listen") == [server, "127.0.0.1:5300", unix]
    peers = [server, "[::1]:7", "127.0.0.1:4660", "127.0.0.1:4661", unix]
    assert targets(daemon, "connect") == peers
    mapped = "::ffff:127.0.0.1", 9
    assert daemon.run(lingering(lambda: connect(mapped, socket.AF_INET6))) == KILLED
    assert daemon.run(lingering(lambda: socket.socket(type=socket.SOCK_RAW, proto=1))) == KILLED
    assert daemon.violations() == [
        ("connect", "127.0.0.1:9", "kill", "r0"),
        ("connect", "raw socket", "kill", "default.raw-socket"),
    ]


def test_marks(daemon, tmp):
    data = make(tmp / "data")
    daemon.rules(
        {"file": {"path": data}, "action": "allow", "mark": "data"},
        {"connect": {"port": 9}, "when_marked": "data", "action": "deny"},
    )
    daemon.run(lambda: connect(("127.0.0.1", 9)))
    assert daemon.run(lingering(lambda: (spawn("cat", data), connect(("127.0.0.1", 9))))) == KILLED
    assert [event["mark"] for event in daemon.events(op="mark")] == ["data"]
    assert daemon.violations() == [("connect", "127.0.0.1:9", "kill", "r1")]


def test_review(daemon, tmp):
    good, bad = make(tmp / "good"), make(tmp / "bad")
    cedar = """permit (principal, action, resource);
    forbid (principal, action, resource) when { context.target like "*bad" };"""
    gate = {"kind": "cedar", "policy": make(tmp / "gate.cedar", cedar)}
    rule = {"id": "r0", "file": {"path": [good, bad]}, "action": "review", "decider": "gate"}
    daemon.profiles(test={"rules": [rule]}, deciders={"gate": gate})
    assert daemon.run(lingering(lambda: (read(good), read(bad)))) == KILLED
    assert daemon.violations() == [("read", str(bad), "kill", "r0")]
    assert daemon.events(verdict="kill")[0]["after_the_fact"]


def test_lineage_and_kill_agent(daemon, tmp):
    secret = make(tmp / "secret")
    daemon.rules({**deny_file(secret), "action": "kill-agent"})

    def orphan():
        return int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True))

    def helper():
        enrol("helper", "baseline")
        return lingering(lambda: read(secret))()

    with daemon.agent(orphan, lambda: forked(helper), lingering(lambda: read(secret))) as lead:
        pid = lead.step()
        [agent] = daemon.call("agents")
        assert set(agent.pids) == {lead.pid, pid}
        assert lead.step() == KILLED
        assert lead.step() == KILLED
    until(lambda: not daemon.call("agents"))
    agents = [event["agent"] for event in daemon.events(rule="r0")]
    assert agents == ["tester/helper", "tester"]


def test_run_under_baseline(daemon, tmp):
    work = "mkdir a && echo x > a/b && mv a c && git init -q . && git add . && ls -R / | head -50"
    done = cli("run", "--id", "shell", "--", "sh", "-c", f"{work}; exit 7", cwd=tmp)
    assert done.returncode == 7, done.stderr
    assert "/usr/bin/git" in targets(daemon, "exec") and daemon.violations() == []


def test_freeze_and_quarantine(daemon, tmp):
    daemon.rules()
    with daemon.agent(lambda: read(tmp), lingering(lambda: write(tmp / "x")), id="held") as agent:
        assert daemon.call("freeze", "held").processes == 1
        daemon.call("thaw", "held")
        daemon.call("quarantine", "held")
        assert agent.step() == 0
        assert agent.step() == KILLED
    daemon.call("release", "held")
    assert daemon.violations() == [("write", str(tmp / "x"), "kill", "quarantine")]


def test_what_it_cannot_see_is_a_gap(daemon, tmp):
    daemon.rules()
    io_uring_setup, file = 425, make(tmp / "file")

    def work():
        for _ in range(2):
            assert (
                ctypes.CDLL(None).syscall(io_uring_setup, 1, ctypes.create_string_buffer(120)) > 0
            )

    daemon.run(work)
    [gap] = daemon.events(op="gap", agent="tester")
    assert "io_uring" in gap["reason"]

    deep = make(tmp.joinpath(*["x" * 250] * 14, "file"))
    with daemon.agent(lambda: sum(read(deep) for _ in range(3000)) + read(file)) as agent:
        daemon.process.send_signal(signal.SIGSTOP)
        agent.step()
        daemon.process.send_signal(signal.SIGCONT)
    [gap] = daemon.events(op="gap", agent="")
    assert "unjudged" in gap["reason"] and gap["count"] == daemon.call("status").events_lost > 0


def test_a_policy_that_it_cannot_honour_is_refused(daemon):
    with pytest.raises(Error, match="sees no host names"):
        daemon.rules({"connect": {"host": "example.com"}, "action": "deny"})
    daemon.rules()


def test_agents_outlast_a_restart_and_no_other_sensor_is_chosen_silently(daemon, tmp):
    secret = make(tmp / "secret")
    daemon.rules(deny_file(secret))
    steps = lambda: subprocess.Popen(["sleep", "600"]).pid, lingering(lambda: read(secret))
    with daemon.agent(*steps) as agent:
        daemon.stop(signal.SIGKILL)
        child = agent.step()
        done = cli("daemon", "--sensor", "auto", "--state-dir", tmp)
        assert done.returncode and "no BTF" in done.stderr and "--sensor bcc" in done.stderr
        daemon.start()
        [found] = daemon.call("agents")
        assert set(found.pids) == {agent.pid, child}
        assert agent.step() == KILLED
    [gap] = daemon.events(op="gap", agent="tester")
    assert "while the daemon was down" in gap["reason"]


def test_doctor(doctor):
    report = doctor.communicate()[0]
    assert doctor.returncode == 0, report
    assert "after the fact" in report and "canary: seen" in report
