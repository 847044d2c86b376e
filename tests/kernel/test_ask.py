"""The hold: an operation waits, unseen, for an answer that serves it alone."""

import ctypes
import os
import pty
import select
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from errno import EACCES
from pathlib import Path

import psutil
import pytest

from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.kernel import pins
from tests.kernel import linux
from tests.kernel.decider import ask
from tests.kernel.harness import PATIENCE, Refused, attempt, make, read, spawn, until, write
from tests.kernel.test_sockets import connect, serve

pytestmark = pytest.mark.hooks


def parked(pid):
    """The process's threads that the daemon has stopped."""
    states = (Path(task, "stat").read_text() for task in Path(f"/proc/{pid}/task").iterdir())
    return sum(state.rpartition(") ")[2][0] == "t" for state in states)


@pytest.mark.parametrize("allowed", [True, False])
def test_nothing_happens_until_the_answer(daemon, decider, tmp, allowed):
    server = serve(("127.0.0.1", 0))
    old, made, touched = make(tmp / "held/old"), tmp / "held/new", tmp / "touched"
    ask(
        daemon,
        decider,
        {"file": {"path": tmp / "held/*"}},
        {"exec": {"program": "**/touch"}},
        {"connect": {"port": server.getsockname()[1]}},
    )
    effects = {
        "file_write": (lambda: write(made), made.exists),
        "exec": (lambda: spawn("touch", touched), touched.exists),
        "connect": (
            lambda: connect(server.getsockname()),
            lambda: bool(select.select([server], [], [], 0)[0]),
        ),
        "file_write ": (lambda: attempt(old.unlink), lambda: not old.exists()),
    }
    with server, daemon.agent(*(step for step, _ in effects.values())) as agent:
        for action, (_, happened) in effects.items():
            agent.start_step()
            asked = decider.next()
            time.sleep(0.1)
            assert asked.action == f"ToolCall::{action.strip()}" and not happened()
            asked.say(allowed)
            assert agent.result() in ([0] if allowed else [EACCES, Refused(EACCES)])
            assert happened() == allowed
    answers = [(event["op"], event["verdict"]) for event in daemon.events(decider="gate")]
    verdict = "allow" if allowed else "deny"
    assert answers == [(op, verdict) for op in ("write", "exec", "connect", "write")]
    assert len(daemon.events(op="exec", target="/usr/bin/touch")) == 1


def test_calls_that_meet_several_hooks_ask_each_question_once(daemon, decider, tmp):
    for directory in "lower", "upper", "work":
        (tmp / directory).mkdir()
    make(tmp / "lower/file")
    layers = f"lowerdir={tmp}/lower,upperdir={tmp}/upper,workdir={tmp}/work"
    linux.mount("overlay", tmp / "held/overlay", "overlay", options=layers)
    file, script = make(tmp / "held/file"), make(tmp / "script", "#!/bin/sh  -e \nexit 3\n", 0o777)
    ask(
        daemon,
        decider,
        {"file": {"path": tmp / "held/**"}},
        {"exec": {"program": [script, "/bin/sh"]}},
    )
    decider.rule = lambda asked: True

    def opened(path, flags):
        return lambda: attempt(lambda: os.close(os.open(path, flags)))

    calls = [
        (opened(file, os.O_RDWR | os.O_TRUNC), 0, ["write", "read"]),
        (opened(tmp / "held/new", os.O_RDWR | os.O_CREAT | os.O_EXCL), 0, ["write", "read"]),
        (opened(tmp / "held/overlay/file", os.O_WRONLY | os.O_TRUNC), 0, ["write"]),
        (lambda: attempt(file.rename, tmp / "held/moved"), 0, ["write", "write"]),
        (
            lambda: [read(tmp / "held" / name) for name in ("new", "moved") * 2],
            [0] * 4,
            ["read"] * 4,
        ),
        (lambda: spawn(script, "now"), 3, ["exec", "exec"]),
    ]
    with daemon.agent(*(call for call, *_ in calls)) as agent:
        for _, result, questions in calls:
            decider.seen.clear()
            assert agent.step() == result
            assert [a.action.split(":")[-1].split("_")[-1] for a in decider.seen] == questions
    assert decider.seen[1].context["args"] == ["/bin/sh", "-e", str(script), "now"]
    linux.call("umount2", tmp / "held/overlay", 0)


def test_other_threads_run_and_the_waiting_one_uses_no_cpu(daemon, decider, tmp):
    held, free = make(tmp / "held"), tmp / "free"
    ask(daemon, decider, {"file": {"path": held}})

    def work():
        signal.signal(signal.SIGCONT, lambda *_: None)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(read, held)
            until(lambda: parked(os.getpid()))
            make(free)
            return waiting.result()

    with daemon.agent(work) as agent:
        agent.start_step()
        asked = decider.next()
        until(free.exists)
        time.sleep(0.3)
        used = psutil.Process(agent.pid).cpu_times()
        time.sleep(1)
        assert psutil.Process(agent.pid).cpu_times() == used
        asked.say(True)
        assert agent.result() == 0


def test_an_interactive_shell_notices_nothing_and_can_interrupt(daemon, decider, tmp):
    held = make(tmp / "held", "content\n")
    ask(daemon, decider, {"file": {"path": held}}, {"exec": {"program": "**/uname"}})
    terminal, other_end = pty.openpty()
    shown = b""

    def shell():
        os.login_tty(other_end)
        os.execve("/bin/bash", ["bash", "--norc", "-i"], {"PATH": "/usr/bin", "PS1": "=$?="})

    def expect(text):
        nonlocal shown
        while text not in shown:
            assert select.select([terminal], [], [], PATIENCE)[0], shown
            shown += os.read(terminal, 4096)
        before, _, shown = shown.partition(text)
        return before

    def waiting(command):
        os.write(terminal, command.encode() + b"\n")
        asked = decider.next()
        family = psutil.Process(agent.pid)
        until(lambda: any(parked(each.pid) for each in (family, *family.children())))
        return asked

    with daemon.agent(shell) as agent:
        agent.start_step()
        expect(b"=0=")
        for command, output in ("uname", b"Linux"), (f"read -r x <{held}; echo $x", b"content"):
            waiting(command).say(True)
            printed = expect(b"=0=")
            assert output in printed and b"Stopped" not in printed
        waiting(f"cat {held}")
        os.write(terminal, b"\x03")
        expect(b"=130=")
    assert until(lambda: daemon.events(verdict="deny"))[0]["reason"].startswith("The process ended")


@pytest.mark.slow
def test_node_goes_on_while_its_pool_waits(daemon, decider, tmp):
    held, ticked = make(tmp / "held", "7"), tmp / "ticked"
    ask(daemon, decider, {"file": {"path": held}})
    program = f"""const fs = require("fs");
        fs.readFile("{held}", (error, text) => process.exit(error ? 1 : +text));
        setTimeout(() => fs.writeFileSync("{ticked}", ""), 1000);"""
    with daemon.agent(lambda: spawn("node", "-e", program)) as agent:
        agent.start_step()
        asked = decider.next()
        until(ticked.exists)
        asked.say(True)
        assert agent.result() == 7


def test_an_answer_serves_only_what_was_asked(daemon, decider, tmp):
    first, second = make(tmp / "held/1"), make(tmp / "held/2")
    ask(daemon, decider, {"file": {"path": tmp / "held/*"}}, {"exec": {"program": "**/test"}})
    libc = ctypes.CDLL(None, use_errno=True)

    def swapped(buffer, value, call):
        def swap():
            until(lambda: parked(os.getpid()))
            buffer.value = value
            make(tmp / "swapped")

        threading.Thread(target=swap).start()
        return call() < 0 and ctypes.get_errno()

    path, argument = ctypes.create_string_buffer(bytes(first)), ctypes.create_string_buffer(b"1")
    steps = [
        lambda: swapped(path, bytes(second), lambda: libc.open(path, os.O_RDONLY)),
        lambda: swapped(argument, b"2", lambda: libc.execl(b"/bin/test", b"test", argument, None)),
    ]
    with daemon.agent(*steps) as agent:
        for _ in steps:
            agent.start_step()
            innocent = decider.next()
            until((tmp / "swapped").exists)
            (tmp / "swapped").unlink()
            innocent.say(True)
            real = decider.next()
            assert real.target == str(second) or real.context["args"] == ["test", "2"]
            real.say(False)
            assert agent.result() == EACCES


def test_an_agent_can_not_release_itself(daemon, decider, tmp):
    held = make(tmp / "held")
    ask(daemon, decider, {"file": {"path": held}})

    def shake():
        with subprocess.Popen(
            ["cat", held], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)
        ) as cat:
            until(lambda: parked(cat.pid))
            for _ in range(20):
                for number in signal.SIGCONT, signal.SIGINT, signal.SIGSTOP, signal.SIGCONT:
                    cat.send_signal(number)
                attempt(linux.call, "ptrace", 17, cat.pid, 0, 0)  # PTRACE_DETACH
                time.sleep(0.01)
            until(lambda: parked(cat.pid))
            make(tmp / "shaken")
        return cat.returncode

    with daemon.agent(shake) as agent:
        agent.start_step()
        asked = decider.next()
        until((tmp / "shaken").exists)
        asked.say(False)
        assert agent.result() == 1
    assert len(decider.seen) == 1


def test_a_killed_waiter_is_reaped_and_its_answer_serves_the_retry(daemon, decider, tmp):
    held = make(tmp / "held")
    ask(daemon, decider, {"file": {"path": held}})

    def give_up():
        with subprocess.Popen(["cat", held]) as cat:
            until(lambda: parked(cat.pid))
            cat.kill()
        return cat.returncode

    with daemon.agent(give_up, lambda: spawn("cat", held)) as agent:
        assert agent.step() == -signal.SIGKILL
        until(lambda: daemon.events(verdict="deny"))
        decider.next().say(True)
        assert agent.step() == 0
    assert len(decider.seen) == 1


def test_what_can_not_be_held_is_refused_and_its_retry_served(daemon, decider, tmp, probe):
    doors, held = probe("doors", "-no-pie"), make(tmp / "held")
    ask(daemon, decider, {"file": {"path": held}})

    def tries(door):
        return lambda: spawn(doors, door, held)

    def retries(door):
        return lambda: until(lambda: not spawn(doors, door, held))

    for door in "uring-open", "uring-open-worker":
        with daemon.agent(tries(door), retries(door), tries(door)) as agent:
            assert agent.step() == EACCES
            decider.next().say(True)
            assert agent.step() and agent.step() == EACCES
            decider.next().say(False)


def test_a_traced_process_is_held_too(daemon, decider, tmp):
    held = make(tmp / "held")
    ask(daemon, decider, {"file": {"path": held}})
    decider.rule = lambda asked: time.sleep(0.3) or True

    def trace():
        if not (child := os.fork()):
            linux.call("ptrace", 0, 0, 0, 0)  # PTRACE_TRACEME
            os._exit(read(held))
        while os.WIFSTOPPED(status := os.waitpid(child, 0)[1]):
            linux.call("ptrace", 7, child, 0, os.WSTOPSIG(status))  # PTRACE_CONT
        return status

    assert daemon.run(trace) == 0


def test_answers_are_cached_in_the_kernel_until_a_reload(daemon, decider, tmp):
    held = make(tmp / "held")
    ask(daemon, decider, {"file": {"path": held}}, cache="10m")
    decider.rule = lambda asked: True
    with daemon.agent(*[lambda: read(held)] * 3) as agent:
        assert agent.step() == 0
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            assert agent.step() == 0
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        assert len(decider.seen) == 1
        assert daemon.run(lambda: read(held)) == 0 and len(decider.seen) == 2
        decider.rule = lambda asked: False
        daemon.call("reload")
        assert agent.step() == EACCES


def test_a_reload_judges_what_waits_by_the_new_policy(daemon, decider, tmp):
    held = make(tmp / "held")
    ask(daemon, decider, {"file": {"path": held}})
    with daemon.agent(lambda: read(held)) as agent:
        agent.start_step()
        decider.next()
        until(lambda: parked(agent.pid))
        daemon.rules({"file": {"path": held}, "action": "deny"})
        assert agent.result() == EACCES


def test_a_new_mount_does_not_ask_again(daemon, decider, tmp):
    held = make(tmp / "held")
    ask(daemon, decider, {"file": {"path": held}})
    generations = lambda: sorted((pins.DIRECTORY / "notes").glob("policy-*"))  # noqa: E731
    with daemon.agent(lambda: read(held)) as agent:
        agent.start_step()
        asked, before = decider.next(), generations()
        until(lambda: parked(agent.pid))
        linux.mount("tmpfs", tmp / "new", "tmpfs")
        until(lambda: before[-1] not in generations())
        assert parked(agent.pid)
        asked.say(True)
        assert agent.result() == 0
    assert len(decider.seen) == 1
    linux.call("umount2", tmp / "new", 0)


def test_every_layer_has_its_say(daemon, decider, tmp):
    held = make(tmp / "held")
    rule = {"file": {"path": held}, "action": "ask", "decider": "gate"}
    daemon.profiles(
        test={"rules": [{**rule, "id": "outer"}]},
        inner={"rules": [{**rule, "id": "inner"}]},
        flags={"rules": [{"id": "noted", "file": {"path": held}, "action": "flag"}]},
        watches={"mode": "observe", "rules": [{**rule, "id": "watched"}]},
        deciders={"gate": decider.config()},
    )
    decider.rule = lambda asked: asked.context["rule"] == "outer"
    for profile, result in ("inner", EACCES), ("flags", 0), ("watches", 0):
        assert daemon.run(lambda: (enrol("sub", profile), read(held))[1]) == result  # noqa: B023
    assert [asked.context["rule"] for asked in decider.seen] == ["outer", "inner", "outer", "outer"]
    assert [(verdict, rule) for *_, verdict, rule in daemon.violations()] == [
        ("deny", "inner"),
        ("flag", "noted"),
        ("flag", "watched"),
    ]


def test_two_hundred_at_once_are_answered_and_starve_nobody(daemon, decider, tmp):
    files = [make(tmp / f"held/{number}") for number in range(200)]
    quiet = make(tmp / "held/quiet")
    ask(daemon, decider, {"file": {"path": tmp / "held/*"}})
    decider.rule = lambda asked: asked.target == str(quiet) or None

    def flood():
        with ThreadPoolExecutor(len(files)) as pool:
            return list(pool.map(read, files))

    with daemon.agent(flood) as noisy:
        noisy.start_step()
        waiting = [decider.next() for _ in files]
        assert daemon.run(lambda: read(quiet), id="quiet") == 0
        for asked in waiting:
            asked.say(int(Path(asked.target).name) % 2 == 0)
        assert noisy.result() == [0, EACCES] * 100


def test_equal_questions_share_one_request(daemon, decider, tmp):
    held = make(tmp / "held")
    ask(daemon, decider, {"file": {"path": held}})
    with daemon.agent(lambda: list(ThreadPoolExecutor(8).map(read, [held] * 8))) as agent:
        agent.start_step()
        until(lambda: parked(agent.pid) == 8)
        decider.next().say(True)
        assert agent.result() == [0] * 8
    assert len(decider.seen) == 1


def test_a_unix_connect_is_held_though_the_kernel_holds_a_lock(daemon, decider, tmp):
    path = str(tmp / "socket")
    ask(daemon, decider, {"connect": {"socket": path}})
    with serve(path), daemon.agent(lambda: connect(path, socket.SOCK_STREAM)) as agent:
        agent.start_step()
        until(lambda: parked(agent.pid))
        decider.next().say(True)
        assert agent.result() == 0


def test_a_datagram_socket_asks_at_its_first_datagram(daemon, decider):
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("127.0.0.1", 0))
    ask(daemon, decider, {"connect": {"port": server.getsockname()[1]}})
    answers = iter([False, True])
    decider.rule = lambda asked: next(answers)

    def send():
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.connect(server.getsockname())
            return [attempt(client.send, word) for word in (b"1", b"2", b"3")]

    with server:
        assert daemon.run(send) == [EACCES, 0, 0]
        assert [server.recv(1), server.recv(1), len(decider.seen)] == [b"2", b"3", 2]


def test_a_frozen_agent_stays_frozen_through_an_answer(daemon, decider, tmp):
    held = tmp / "held"
    ask(daemon, decider, {"file": {"path": held}}, cache="10m")
    with daemon.agent(lambda: write(held), lambda: write(tmp / "held")) as agent:
        agent.start_step()
        asked = decider.next()
        daemon.call("freeze", "tester")
        asked.say(True)
        until(lambda: daemon.events(decider="gate"))
        time.sleep(0.3)
        assert not held.exists()
        daemon.call("thaw", "tester")
        assert agent.result() == 0 and held.exists()


def test_when_the_daemon_dies_what_waits_is_refused(daemon, decider, tmp):
    held = make(tmp / "held")
    ask(daemon, decider, {"file": {"path": held}})
    with daemon.agent(*[lambda: read(held)] * 3) as agent:
        agent.start_step()
        decider.next()
        until(lambda: parked(agent.pid))
        daemon.stop(signal.SIGKILL)
        assert [agent.result(), agent.step()] == [EACCES, EACCES]
        daemon.start()
        decider.rule = lambda asked: True
        assert agent.step() == 0
    assert all("not there" in event["reason"] for event in daemon.events(verdict="deny", op="read"))
    assert sum(event["count"] for event in daemon.events(verdict="deny", op="read")) == 2


@pytest.mark.slow
def test_a_hung_daemon_is_a_no(daemon, decider, tmp):
    held = make(tmp / "held")
    ask(daemon, decider, {"file": {"path": held}})
    with daemon.agent(lambda: read(held)) as agent:
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            assert agent.step() == EACCES
        finally:
            daemon.process.send_signal(signal.SIGCONT)
