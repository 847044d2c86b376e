"""`run`: the command must find everything as it would without us, or not start at all."""

import os
import signal
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest

RUN = ("run", "--id", "a", "--")
# Prints the name of each signal that it gets, until one ends it.
LISTENER = """
import signal
signals = {signal.SIGINT, signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print("ready", flush=True)
while (number := signal.sigwait(signals)) not in (signal.SIGTERM, signal.SIGHUP):
    print(signal.Signals(number).name, flush=True)
raise SystemExit(number)
"""


def test_the_command_is_the_process_that_enrolled(daemon, cli, tmp_path):
    options = ["--id", "a", "--team", "t", "--workspace", ".", "--timeout", "5m"]
    result = cli("run", *options, "sh", "-c", "echo $$; cat; exit 7", input="in", cwd=tmp_path)
    [(pid, request)] = daemon.requests
    assert (result.returncode, result.stdout, result.stderr) == (7, f"{pid}\nin", "")
    assert (request.team, request.workspace, request.timeout) == ("t", str(tmp_path), 300)


def test_death_by_signal(daemon, cli):
    assert cli(*RUN, "sh", "-c", "kill -KILL $$").returncode == 137


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--id", "a", "--profile", "missing"],
        ["--id", "a", "--bogus"],
        ["--id", "a", "--timeout", "soon"],
        ["--id", "a", "--timeout", "0"],
        ["--id", "a", "--workspace", "/no/such/place"],
    ],
)
def test_it_never_runs_ungoverned(daemon, cli, options):
    result = cli("run", *options, "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    assert "Traceback" not in result.stderr


def test_it_never_runs_without_a_daemon(cli):
    result = cli(*RUN, "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    assert "sudo ebpf-agent daemon" in result.stderr


def test_finding_the_command(daemon, cli, tmp_path):
    for name, mode in ("plain", 0o644), ("script", 0o755):
        (tmp_path / name).mkdir()
        (tmp_path / name / "tool").write_text('echo "$1"')
        (tmp_path / name / "tool").chmod(mode)

    def status(path, name):
        return cli(*RUN, name, "x", env=os.environ | {"PATH": path}, cwd=tmp_path).returncode

    assert status("missing:plain:script", "tool") == 0
    assert status("plain", "tool") == status("", "./plain") == 126
    assert status("plain", "other") == status("", "./other") == status("plain", "") == 127


def test_the_environment_and_arguments_are_exact(daemon, cli, run_dir):
    environment = {b"EBPF_AGENT_RUN_DIR": bytes(run_dir), b"ODD.name": b"\xff=\n"}
    result = cli(*RUN, "env", "-0", b"ARG=\xfe", env=environment, text=False)
    expected = [b"=".join(pair) for pair in environment.items()]
    assert result.stdout.split(b"\0") == [*expected, b"ARG=\xfe", b""]


def test_descriptors_are_inherited_and_none_added(daemon, cli):
    with Path(os.devnull).open() as extra:
        options = {"pass_fds": [extra.fileno()], "capture_output": True, "text": True}
        command = ["ls", "/proc/self/fd"]
        assert cli(*RUN, *command, **options).stdout == subprocess.run(command, **options).stdout


@pytest.mark.parametrize(
    "setup", [[], ["--ignore-signal=INT,HUP,CHLD", "--block-signal=USR1,TERM"]]
)
def test_signal_state_is_inherited(daemon, cli, setup):
    command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    direct = subprocess.check_output(["env", *setup, *command])
    assert subprocess.check_output(["env", *setup, *cli.argv, *RUN, *command]) == direct


def test_signals_from_processes_are_forwarded(daemon, cli):
    process = cli.start(*RUN, sys.executable, "-c", LISTENER)
    assert process.stdout.readline() == "ready\n"
    for number in signal.SIGINT, signal.SIGUSR1:
        process.send_signal(number)
        assert process.stdout.readline() == f"{number.name}\n"
    process.terminate()
    assert process.wait() == signal.SIGTERM


def test_the_terminal_is_shared(daemon, cli):
    master, terminal = os.openpty()
    cli.argv = ("setsid", "--ctty", *cli.argv)
    process = cli.start(*RUN, sys.executable, "-c", LISTENER, stdin=terminal)
    assert process.stdout.readline() == "ready\n"
    os.write(master, termios.tcgetattr(terminal)[6][termios.VINTR])
    assert process.stdout.readline() == "SIGINT\n"
    process.send_signal(signal.SIGUSR1)  # A second SIGINT would come out before this.
    assert process.stdout.readline() == "SIGUSR1\n"
    os.close(terminal)
    os.close(master)
    assert process.wait() == signal.SIGHUP


@pytest.mark.parametrize("script", ["kill -TSTP $$", "trap 'kill -STOP $$' TSTP; kill -TSTP 0"])
def test_job_control_stops_and_continues_both(daemon, cli, script):
    process = cli.start(*RUN, "sh", "-c", f"{script}; exit 3", process_group=0)
    assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 3


def test_a_bare_stop_is_the_childs_own_business(daemon, cli, eventually):
    process = cli.start(*RUN, "sh", "-c", "echo $$; kill -STOP $$; exit 3", process_group=0)
    child = psutil.Process(int(process.stdout.readline()))
    eventually(lambda: child.status() == psutil.STATUS_STOPPED)
    child.resume()
    assert process.wait(60) == 3


@pytest.mark.parametrize("script", ["sleep 0.2; kill -KILL $$", "exec sleep 600"])
def test_timeout_with_and_without_the_daemons_kill(daemon, cli, script):
    result = cli("run", "--id", "a", "--timeout", "100ms", "sh", "-c", script)
    assert result.returncode == 124
    assert "timed out after 0.1 s" in result.stderr


@pytest.mark.parametrize("arguments", [(*RUN, "true"), ("--help",)])
def test_nothing_heavy_is_imported(daemon, cli, arguments):
    cli.argv = (sys.executable, "-X", "importtime", "-m", "ebpf_agent")
    result = cli(*arguments)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "click" in imported
    assert not imported & {"grpc", "pydantic", "asyncio", "sqlite3", "msgspec"}
