"""`audit`: checking the log's chain. These read the state directory, and need no daemon."""

from pathlib import Path
from typing import BinaryIO

import click

from ebpf_agent.cli.log_options import state_dir_option
from ebpf_agent.cli.output import print_json_lines, print_lines
from ebpf_agent.errors import Error
from ebpf_agent.text import count
lazy from ebpf_agent.audit import query, schema
lazy from ebpf_agent.audit import verify as verification
lazy from ebpf_agent.audit.signing import PUBLIC_KEY

_MAX_KEY_BYTES = 1 << 16


@click.group()
def audit() -> None:
    """Check that the audit log is whole."""


@audit.command()
@state_dir_option
@click.option(
    "--key",
    "key_file",
    type=click.File("rb"),
    help="The node's public key, from `audit key`.  [default: the one beside the log]",
)
@click.option(
    "--checkpoint",
    "checkpoint_files",
    type=click.File("rb"),
    multiple=True,
    help="Lines from `audit checkpoint` or an export, that the log must bear out. Can be repeated.",
)
def verify(state_dir: Path, key_file: BinaryIO | None, checkpoint_files: list[BinaryIO]) -> None:
    """Check the log's chain and signatures.

    Names the first record that was edited, removed, moved or cut off, and exits with 1.

    Whoever can read the node's private key can sign another log. Against that, give copies of the
    public key and of checkpoints that were kept off the node.
    """
    checkpoints = [
        each for file in checkpoint_files for each in verification.read_checkpoints(file)
    ]
    key = verification.read_key(
        key_file.read(_MAX_KEY_BYTES) if key_file else _public_key(state_dir)
    )
    report = verification.verify(state_dir / schema.FILE, key, checkpoints)
    parts = [count(report.records, "record")]
    if report.removed:
        parts.append(f"{report.removed} more removed by retention")
    if checkpoints:
        parts.append(f"true to {count(len(checkpoints), 'checkpoint')}")
    print_lines([f"The log is intact: {', '.join(parts)}."])


@audit.command()
@state_dir_option
def key(state_dir: Path) -> None:
    """Print the node's public key, to keep elsewhere."""
    print_lines(_public_key(state_dir).decode(errors="replace").splitlines())


@audit.command()
@state_dir_option
def checkpoint(state_dir: Path) -> None:
    """Print the newest signed checkpoint, to keep elsewhere."""
    with schema.snapshot(state_dir / schema.FILE) as db:
        line = next(query.newest_first(db, query.Filter(ops=["checkpoint"])), None)
    if not line:
        raise Error("the log has no checkpoint yet; a running daemon makes one within a minute")
    print_json_lines([line])


def _public_key(state_dir: Path) -> bytes:
    path = state_dir / PUBLIC_KEY
    try:
        return path.read_bytes()
    except OSError as error:
        remedy = "Use sudo" if isinstance(error, PermissionError) else "Check --state-dir"
        raise Error(f"can't read {path}: {error.strerror}. {remedy}.") from error
