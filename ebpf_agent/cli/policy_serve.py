"""`ebpf-agent policy serve`."""

from pathlib import Path

import click


@click.command()
@click.option(
    "--cedar",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The Cedar policy to answer from.",
)
@click.option(
    "--listen",
    required=True,
    metavar="ADDRESS",
    help="HOST:PORT or unix:PATH. Calls are not encrypted or authenticated.",
)
def serve(cedar: Path, listen: str) -> None:
    """Answer a daemon's questions from a Cedar policy, over gRPC."""
    import asyncio
    import signal

    from ebpf_agent.decision_point.cedar import CedarPolicy
    from ebpf_agent.decision_point.server import serving

    async def serve_until_stopped(policy: CedarPolicy) -> None:
        stopped = asyncio.Event()
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with serving(policy, listen) as address:
            click.echo(f"Serving {click.format_filename(cedar)}, listening on {address}")
            await stopped.wait()

    asyncio.run(serve_until_stopped(CedarPolicy.load(cedar)))
