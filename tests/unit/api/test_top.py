"""`top`: its figures, its frames, and its manners on a real terminal."""

import os
import select
import signal
import termios
import time
from dataclasses import replace

import pytest
from click.testing import CliRunner

from ebpf_agent.api.client import connect
from ebpf_agent.cli.main import main
from ebpf_agent.cli.top.frame import live
from ebpf_agent.cli.top.monitor import SAMPLE, Monitor
from tests.people import served_desk

HOSTILE = "[bold]日本\x1b[2J\n\udcff\u202e:smile:"
SPELLED = r"[bold]日本\x1b[2J\n\xff\u202e:smile:"
RESTORED = "\x1b[?1049l\x1b[?25h"  # the normal screen, and the cursor


@pytest.fixture
def desk(request):
    return served_desk(request)


def look():
    with connect() as daemon:
        return Monitor(daemon).look(patient=True)


def frame(snapshot, width=120, height=40, scroll=0):
    return [line.plain for line in live(snapshot, "", width, height, scroll).lines]


def test_without_a_terminal_it_prints_one_frame(desk):
    lead = desk.daemon.add("lead", instance="i1")
    desk.daemon.add("lead/helper", under=lead, frozen=True)
    for _ in range(2):
        desk.daemon.happen(instance="i1", target="/key", verdict="deny", rule="keys", reason="No.")
    id, _ = desk.hold()
    rows = [line.split() for line in CliRunner().invoke(main, ["top"]).output.splitlines()]
    by_start = {row[0]: row for row in rows if row}
    assert by_start["lead"][-2:] == ["2", "waiting"]
    assert (by_start["└─"][1], by_start["└─"][-1]) == ("helper", "frozen")
    assert by_start[id][-5:] == ["exec", "/usr/bin/git", "push", "'[REDACTED]'", "pushes"]
    assert rows[-1][1:] == ["deny", "lead", "read", "/key", "2", "keys", "No."]


def test_without_a_terminal_a_missing_daemon_is_an_error(run_dir):
    result = CliRunner().invoke(main, ["top"])
    assert result.exit_code == 1 and "not running" in result.output


def test_hostile_text_is_harmless_at_every_size(desk):
    for n in range(30):
        desk.daemon.add(f"agent-{n}", name=HOSTILE, marks=["m"])
        desk.daemon.happen(target=f"{HOSTILE}{n}" * 200, verdict="deny", reason=HOSTILE)
    desk.hold(target=HOSTILE)
    snapshot = look()
    for width in 1, 7, 33, 80, 300:
        for height in 1, 4, 9, 19, 20, 50:
            lines = live(snapshot, "", width, height, 0).lines
            assert len(lines) == height
            assert all(line.cell_len <= width and line.plain.isprintable() for line in lines)
    assert f"exec '{SPELLED}'" in "\n".join(frame(snapshot))
    assert f"read '{SPELLED}" in "\n".join(frame(snapshot))


def test_a_crowd_scrolls_with_the_busiest_first(desk):
    agents = [desk.daemon.add(f"agent-{n}") for n in range(1000)]
    helper = desk.daemon.add("agent-700/helper", under=agents[700])
    desk.daemon.happen(instance=helper.instance)
    snapshot = look()
    assert [line[:9].strip() for line in frame(snapshot)[5:8]] == [
        "agent-700",
        "└─ helper",
        "agent-0",
    ]
    assert "to 1,001 of 1,001" in frame(snapshot, scroll=5000)[3]
    assert any(line.startswith("agent-999") for line in frame(snapshot, scroll=5000))


def test_one_agents_noise_hides_nothing_of_another(desk):
    desk.daemon.happen(agent="quiet", target="/key", verdict="deny")
    for n in range(3000):
        desk.daemon.happen(agent="noisy", instance="i1", target=f"/noise-{n}", verdict="deny")
    for n in range(20):
        desk.hold(target=f"/noise-{n}")
    id, _ = desk.hold(instance="i2")
    snapshot = look()
    shown = "\n".join(frame(snapshot, height=24))
    assert "/key" in shown and "/noise-2999" in shown and id in shown
    assert snapshot.violation_counts["i1"] == 3000


def test_a_flood_is_sampled_and_nothing_counts_twice(desk):
    with connect() as daemon:
        monitor = Monitor(daemon)
        desk.daemon.happen(instance="i1", verdict="deny")
        monitor.look()
        size, now = 3 * SAMPLE, time.time_ns()
        for _ in range(size):
            desk.daemon.happen(instance="i2", op="write", time=now)
        desk.daemon.state = replace(desk.daemon.state, events=size)
        monitor.look()
        snapshot = monitor.look()
    rates = snapshot.rates
    assert rates.estimated and rates.history[-1] == 0
    assert rates.by_op["write"] / rates.by_op["read"] == pytest.approx(size)
    assert snapshot.violation_counts == {"i1": 1}


class Terminal:
    def __init__(self, cli):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (24, 100))
        self.settings = termios.tcgetattr(self.slave)
        env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.slave)
        self.process = cli.start("top", env=env | {"TERM": "xterm"}, **streams)

    def expect(self, text):
        seen = b""
        while text.encode() not in seen:
            assert select.select([self.master], [], [], 60)[0], seen
            seen += os.read(self.master, 1 << 16)
        return seen.decode(errors="replace")

    def is_sound(self):
        return termios.tcgetattr(self.slave) == self.settings


@pytest.fixture
def terminal(cli):
    # A shell's background job ignores SIGINT, and so would its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    terminal = Terminal(cli)
    yield terminal
    os.close(terminal.master)
    os.close(terminal.slave)


def test_it_waits_for_the_daemon_and_rides_out_its_absence(terminal, request):
    terminal.expect("not running")
    desk = served_desk(request)
    for n in range(50):
        desk.daemon.add(f"agent-{n}")
    terminal.expect("agent-0")
    os.write(terminal.master, b"\x1b[B")
    terminal.expect(" 2 to ")
    desk.daemon.shut_down()
    terminal.expect("Waiting: ")
    os.write(terminal.master, b"q")
    terminal.expect(RESTORED)
    assert terminal.process.wait() == 0 and terminal.is_sound()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_signals_leave_the_terminal_sound(desk, terminal, number, status):
    terminal.expect("None is running")
    assert not terminal.is_sound()
    terminal.process.send_signal(signal.SIGTSTP)
    terminal.expect(RESTORED)
    os.waitpid(terminal.process.pid, os.WUNTRACED)
    assert terminal.is_sound()
    terminal.process.send_signal(signal.SIGCONT)
    terminal.expect("None is running")
    terminal.process.send_signal(number)
    terminal.expect(RESTORED)
    assert terminal.process.wait() == status and terminal.is_sound()


def test_an_agent_is_told_why_it_may_not_look(desk, terminal):
    desk.daemon.agent_pids.add(terminal.process.pid)
    assert RESTORED in terminal.expect("inside an agent")
    assert terminal.process.wait() == 1 and terminal.is_sound()
