"""bcc, with the 6.1 guest's headers: for the bcc sensor, and for bcc's own tools as witnesses."""

from pathlib import Path

from tools import apt, kernels


def tool(name: str) -> Path:
    """One of bcc's tools, such as opensnoop. Most need debugfs mounted in the guest."""
    return Path(f"/usr/sbin/{name}-bpfcc")


def fetch(*, everything: bool) -> None:
    if everything:
        apt.install(["bpfcc-tools", "python3-bpfcc"])
        kernels.fetch_headers("6.1")
