"""`ebpf-agent policy serve`."""

from functools import partial
from pathlib import Path
lazy import asyncio
lazy import signal

import click

from ebpf_agent.cli.output import complain
lazy from ebpf_agent.decision_point.cedar import CedarPolicy
lazy from ebpf_agent.decision_point.credentials import Tokens, tls_context
lazy from ebpf_agent.decision_point.decision_log import DecisionLog
lazy from ebpf_agent.decision_point.files import Loaded
lazy from ebpf_agent.decision_point.server import serving
lazy from ebpf_agent.decision_point.service import DecisionPoint

_file_option = partial(click.option, type=click.Path(path_type=Path), metavar="FILE")


@click.command()
@_file_option("--cedar", required=True, help="The Cedar policy to answer from.")
@_file_option("--schema", help="A Cedar schema of your SDKs' actions, to check them against.")
@_file_option("--entities", help="Cedar entities, as JSON: groups, owners and other attributes.")
@click.option(
    "--listen",
    default="127.0.0.1:9443",
    show_default=True,
    metavar="ADDRESS",
    help="HOST:PORT or unix:PATH, for both gRPC and HTTP.",
)
@_file_option("--tls-cert", help="Serve TLS with this PEM certificate chain.")
@_file_option("--tls-key", help="The certificate's private key.")
@_file_option("--tls-client-ca", help="Require a client certificate that this CA signed.")
@_file_option("--token-file", help="Require one of these bearer tokens, one a line.")
@_file_option("--decision-log", help="Append each decision here, as a line of JSON.")
@click.option("--insecure", is_flag=True, help="Listen beyond loopback without TLS or a token.")
def serve(
    cedar: Path,
    schema: Path | None,
    entities: Path | None,
    listen: str,
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_client_ca: Path | None,
    token_file: Path | None,
    decision_log: Path | None,
    insecure: bool,
) -> None:
    """Answer daemons and SDKs from a Cedar policy.

    Speaks AuthZEN 1.0, and agentguard's gRPC and HTTP. Reloads its files when they change and on
    SIGHUP; a bad file leaves the old one in force.
    """
    tls = None
    if tls_cert and tls_key:
        tls_files = tls_cert, tls_key, tls_client_ca
        tls = Loaded(partial(tls_context, *tls_files), tls_files)
    elif tls_cert or tls_key or tls_client_ca:
        raise click.UsageError("TLS needs both --tls-cert and --tls-key.")
    point = DecisionPoint(
        Loaded(partial(CedarPolicy.load, cedar, schema, entities), [cedar, schema, entities]),
        Loaded(partial(Tokens, token_file), [token_file]) if token_file else None,
        tls,
        DecisionLog(decision_log) if decision_log else None,
    )

    async def serve_until_stopped() -> None:
        stopped, hangup = asyncio.Event(), asyncio.Event()
        events = {signal.SIGTERM: stopped, signal.SIGINT: stopped, signal.SIGHUP: hangup}
        for number, event in events.items():
            asyncio.get_running_loop().add_signal_handler(number, event.set)
        async with serving(point, listen, insecure) as address, asyncio.TaskGroup() as tasks:
            click.echo(f"Serving {click.format_filename(cedar)}, listening on {address}")
            if unchecked := point.policy.value.unchecked_actions:
                complain(f"Taken as SDKs' actions, and not checked: {', '.join(unchecked)}")
            following = tasks.create_task(point.follow_files(hangup, complain))
            await stopped.wait()
            following.cancel()

    asyncio.run(serve_until_stopped())
