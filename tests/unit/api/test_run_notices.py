"""What `run` prints while its agent works, and what it does afterwards."""

import os
import subprocess
import tty
from contextlib import ExitStack, closing, suppress

import pytest

from ebpf_agent.api import listener, notices
from ebpf_agent.api.enrol_client import enrol, watch
from ebpf_agent.cli import files
from ebpf_agent.errors import Error, InputError

LINE = "ebpf-agent: denied read /srv/key for a: no-keys: Not for agents. (ebpf-agent why 2)\n"
WAIT = ("sh", "-c", "echo ready; read line; exit 7")


@pytest.fixture
def running(daemon, cli):
    """Starts `run`, and returns it with the newest agent once the command waits for its input."""

    def start(*arguments, command=WAIT, **options):
        process = cli.start("run", "--id", "a", *arguments, "--", *command, **options)
        assert process.stdout.readline() == "ready\n"
        return process, daemon.running[-1][1]

    return start


def finish(process):
    errors = process.communicate("\n", timeout=60)[1]
    return process.returncode, errors


def test_refusals_and_waits_are_printed_as_they_happen_and_at_the_end(daemon, running):
    process, agent = running()
    daemon.refuse(agent)
    daemon.refuse(daemon.add("other"))
    daemon.refuse(agent, verdict="flag")
    daemon.refuse(agent, enforced=False)
    more = {"state": "waiting", "approval": "k3", "operation": "write"}
    daemon.act(agent, op="approval", target="/srv/x", more=more)
    daemon.flush_soon()
    assert process.stderr.readline() == LINE
    assert "write /srv/x; to allow it, run `ebpf-agent approve k3`" in process.stderr.readline()
    daemon.refuse(agent, "/\x1b[2J\n\udcff")  # still in the ring when the command exits
    status, errors = finish(process)
    assert (status, errors.count("\n")) == (7, 1)
    assert r"'/\x1b[2J\n\xff'" in errors


def test_a_flood_is_cut_short_but_for_its_last(daemon, running):
    process, agent = running()
    for number in range(1000):
        daemon.refuse(agent, f"/srv/{number // 2}")
    lines = finish(process)[1].splitlines()
    assert len(lines) < 20 and "/srv/499 " in lines[-2]
    assert lines[-1].startswith(f"ebpf-agent: {1001 - len(lines)} more refusals")


def test_quiet(daemon, running):
    process, agent = running("--quiet")
    daemon.refuse(agent)
    assert finish(process) == (7, "")


@pytest.mark.parametrize(
    ("outer", "inner", "refusal", "wait"),
    [((), (), "inner", "outer"), (("-q",), (), "inner", "inner"), ((), ("-q",), "outer", "outer")],
)
def test_nested_runs_print_each_line_once(daemon, cli, running, outer, inner, refusal, wait):
    command = ("sh", "-c", '"$@" 2>&1', "sh", *cli.argv, "run", "--id", "b", *inner, *WAIT)
    process, agent = running(*outer, command=command)
    daemon.refuse(agent)
    daemon.refuse(daemon.add("c", under=agent))
    daemon.act(agent, op="approval", more={"state": "waiting", "approval": "k3"})
    streams = dict(zip(["inner", "outer"], process.communicate("\n", timeout=60), strict=True))
    for text, place in ("for b:", refusal), ("for c:", refusal), ("approve k3", wait):
        assert [name for name, all in streams.items() for _ in range(all.count(text))] == [place]


def test_a_restart_of_the_daemon_loses_and_repeats_nothing(daemon, running):
    process, agent = running()
    daemon.refuse(agent)
    daemon.flush_soon()
    assert process.stderr.readline() == LINE
    daemon.shut_down()
    daemon.refuse(agent, "/srv/other")
    daemon.start_up()
    assert "/srv/other" in process.stderr.readline()
    daemon.shut_down()
    assert finish(process) == (7, "")


def test_a_raw_terminal_gets_whole_lines(daemon, running):
    master, terminal = os.openpty()
    tty.setraw(terminal)
    process, agent = running(stderr=terminal)
    daemon.refuse(agent)
    assert finish(process)[0] == 7
    assert os.read(master, 4096).decode() == LINE.replace("\n", "\r\n")
    os.close(terminal)
    os.close(master)


@pytest.mark.parametrize("state", ["closed", "broken", "full", "no space"])
def test_a_useless_stderr_changes_nothing(daemon, cli, running, state):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with os.fdopen(reader) as pipe, os.fdopen(writer, "w"):
        with suppress(BlockingIOError):
            while state == "full":
                os.write(writer, bytes(4096))
        os.set_blocking(writer, True)
        if state == "broken":
            pipe.close()
        redirect = {"closed": "2>&-", "no space": "2>/dev/full"}.get(state, "")
        cli.argv = ("sh", "-c", f'exec "$@" {redirect}', "sh", *cli.argv)
        process, agent = running("--fail-on", "kill", stderr=writer)
        daemon.refuse(agent)
        daemon.flush_soon()
        assert finish(process)[0] == 7


def test_watchers_leave_room_to_enrol_and_go_when_they_hang_up(daemon, monkeypatch, eventually):
    monkeypatch.setattr(listener, "CONNECTIONS_FOR_ROOT", 2)
    daemon.act(daemon.add("a"), op="start")
    with ExitStack() as stack:
        for _ in range(3):
            assert next(stack.enter_context(closing(watch("0000", 0, follow=True))))
        assert enrol("a")
    eventually(lambda: not notices._printers["0000"].connections)


@pytest.mark.parametrize(
    ("verdict", "level", "status"),
    [("flag", "deny", 7), ("deny", "deny", 123), ("kill", "flag", 123)],
)
def test_fail_on(daemon, running, verdict, level, status):
    process, agent = running("-q", "--fail-on", level)
    daemon.refuse(daemon.add("other"), verdict="kill")
    daemon.refuse(daemon.add("helper", under=agent), verdict=verdict)
    assert finish(process)[0] == status


def test_fail_on_never_passes_for_want_of_a_daemon(daemon, running):
    process, _ = running("--fail-on", "deny")
    daemon.shut_down()
    process.stdin.close()
    while process.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.3)
        process.terminate()  # rather than wait for the daemon to come back
    assert (process.returncode, "can't be read" in process.stderr.read()) == (125, True)


def test_fail_on_never_passes_over_lost_events(daemon, running):
    process, _ = running("--fail-on", "deny")
    daemon.happen(op="gap", agent="", count=3)
    status, errors = finish(process)
    assert (status, "lost 3 events" in errors) == (125, True)


def test_the_report_replaces_a_planted_link(daemon, running, tmp_path):
    page, victim = tmp_path / "page.html", tmp_path / "victim"
    victim.write_text("mine")
    process, agent = running("--report", page)
    page.symlink_to(victim)
    daemon.refuse(agent)
    daemon.happen(op="gap", agent="", count=3)
    status, errors = finish(process)
    assert (status, "lost 3 events" in errors) == (7, True)
    assert victim.read_text() == "mine" and "Not for agents." in page.read_text()


def test_a_directory_may_be_made_anew_but_not_become_a_link(tmp_path):
    (tmp_path / "out").mkdir()
    path = files.destination(f"{tmp_path}/out/page")
    (tmp_path / "out").rename(tmp_path / "elsewhere")
    (tmp_path / "out").symlink_to("elsewhere")
    with pytest.raises(Error, match="a link or a file has taken"):
        files.replace(path, b"x")
    (tmp_path / "out").unlink()
    (tmp_path / "out").mkdir()
    files.replace(path, b"x")
    assert list(tmp_path.glob("*/*")) == [path]


@pytest.mark.parametrize("name", ["/dev/null", "/dev/stdout", "/no/such/page", "/tmp", "", "-"])
def test_a_bad_destination_is_refused_beforehand(name):
    with pytest.raises(InputError):
        files.destination(name)
