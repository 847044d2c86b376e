"""`run`: starts a command as an agent."""

import errno
import os
import signal
from pathlib import Path
from typing import Any

import click

from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.cli.options import agent_options
from ebpf_agent.cli.output import complain
from ebpf_agent.cli.run.audit import Audit
from ebpf_agent.cli.run.stderr import SharedStderr
from ebpf_agent.cli.run.supervisor import supervise
from ebpf_agent.cli.run.watcher import Watcher
from ebpf_agent.durations import parse_duration
from ebpf_agent.errors import Error
from ebpf_agent.explain.wording import VIOLATIONS

VIOLATED = 123
# As env(1) and timeout(1) have them.
TIMED_OUT = 124
FAILED = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class _Run(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            ctx.exit(FAILED)  # The usual 2 would pass for the command's own status.


@click.command(cls=_Run, context_settings={"allow_interspersed_args": False})
@agent_options
@click.option(
    "--timeout",
    type=parse_duration,
    metavar="DURATION",
    help="Kill the agent and all that it started after this long, like 90s or 2h.",
)
@click.option("--quiet", "-q", is_flag=True, help="Don't print refusals, or waits for a person.")
@click.option("--report", metavar="FILE", help="Afterwards, write a page about the run.")
@click.option(
    "--fail-on",
    type=click.Choice(VIOLATIONS, case_sensitive=False),
    help="Exit 123 if an operation got this verdict, or a stricter one.",
)
@click.argument("command", nargs=-1, required=True, metavar="-- CMD...")
@click.pass_context
def run(
    context: click.Context,
    /,
    command: tuple[str, ...],
    timeout: float | None,
    quiet: bool,
    report: str | None,
    fail_on: str | None,
    **agent: Any,
) -> None:
    """Run a command as an agent.

    It is governed from its first instruction.

    Exits with the command's status, or 128+N if signal N ended it. Otherwise 123 is for --fail-on,
    124 means that it timed out, 125 that it could not be governed and so was not run or that
    --report or --fail-on failed, 126 that it could not be executed, and 127 that it was not found.
    """
    stderr = SharedStderr()
    program = _find(command[0])
    if program is None:
        complain(f"{command[0]}: command not found")
        context.exit(NOT_FOUND)
    environment = _original_environment()

    def become_agent() -> int:
        try:
            watcher.introduce(enrol(timeout=timeout, **agent)["instance"])
        except Error as error:
            complain(str(error))
            return FAILED
        return _execute(program, command, environment)

    try:
        audit = Audit(report, fail_on, stderr)
        watcher = Watcher(stderr, quiet)
        try:
            status = supervise(become_agent, watcher.start, timeout, on_crash=FAILED)
        except TimeoutError:
            stderr.say(f"{agent['id']} timed out after {timeout:g} s and was killed")
            status = TIMED_OUT
        watcher.finish()
        if watcher.instance and not audit.passes(watcher.instance):
            status = VIOLATED
    except Error as error:
        stderr.say(str(error))
        status = FAILED
    except OSError as error:
        stderr.say(f"can't start a process: {error.strerror}")
        status = FAILED
    context.exit(status)


def _find(name: str) -> str | None:
    """Searches by looking, because the kernel would judge and log every attempt to execute."""
    if "/" in name:
        return name
    candidates = [f"{directory or '.'}/{name}" for directory in os.get_exec_path()]
    files = [path for path in candidates if os.path.isfile(path)]  # noqa: PTH113 (never raises)
    return min(files, key=lambda path: not os.access(path, os.X_OK), default=None)


def _original_environment() -> dict[bytes, bytes]:
    """What this process was given: in the C locale, Python adds LC_CTYPE to its own."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    environment: dict[bytes, bytes] = {}
    for name, equals, value in (entry.partition(b"=") for entry in entries):
        if name and equals:
            environment.setdefault(name, value)
    return environment


def _execute(program: str, command: tuple[str, ...], environment: dict[bytes, bytes]) -> int:
    """Returns only if it fails, with the exit status for that."""
    # Python ignores these two before any of our code can see how they were set.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    try:
        try:
            os.execve(program, command, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script without "#!" goes to the shell, as in execvp(3).
            os.execve("/bin/sh", ["/bin/sh", program, *command[1:]], environment)
    except OSError as error:
        message = f"can't execute {program}: {error.strerror}"
        if error.errno == errno.EACCES and os.access(program, os.X_OK) and Path(program).is_file():
            message += "; if a rule refused it, `ebpf-agent why` shows which"
        complain(message)
        return NOT_FOUND if error.errno == errno.ENOENT else NOT_EXECUTABLE
