"""The entry point, and the one place where a failure becomes a message and an exit status."""

import io
import signal
import sys
from typing import Any

import click

from ebpf_agent.cli.lazy import LazyGroup
from ebpf_agent.cli.output import complain
from ebpf_agent.errors import Error, InputError

COMMANDS = {
    "daemon": "host",
    "status": "status",
    "doctor": "host",
    "run": "run",
    "register": "agents",
    "ps": "agents",
    "top": "top",
    "inventory": "inventory",
    "events": "events",
    "why": "why",
    "report": "report",
    "kill": "controls",
    "freeze": "controls",
    "thaw": "controls",
    "quarantine": "controls",
    "release": "controls",
    "approvals": "approvals",
    "approve": "approvals",
    "reject": "approvals",
    "revoke": "approvals",
    "policy": "policy",
    "audit": "audit",
    "completion": "completion",
    "unload": "host",
}


class _Main(LazyGroup):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            complain(str(error))
            ctx.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt:
            complain("interrupted")
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            # The reader has had enough, as `head` does, which calls for no message.
            _discard_output()
            ctx.exit(128 + signal.SIGPIPE)
        except OSError as error:
            complain(str(error))
            _discard_output()
            ctx.exit(1)


def _discard_output() -> None:
    """Keeps Python from failing at the same write again when it exits."""
    sys.stdout = io.StringIO()


@click.group(cls=_Main, modules=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ebpf-agent", message="ebpf-agent %(version)s")
def main() -> None:
    """Trace and govern AI agents from the kernel."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that is not UTF-8
