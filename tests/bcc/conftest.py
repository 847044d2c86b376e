"""One daemon with the bcc sensor, in a guest that has its kernel's headers and shows no BTF."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.kernel.conftest import daemon, decider, guest, tmp  # noqa: F401 (fixtures)
from tests.kernel.harness import Daemon


@pytest.fixture(scope="session")
def doctor(guest):  # noqa: F811
    """It compiles while the daemon does, which takes a guest a minute."""
    subprocess.run(["mount", "-t", "tmpfs", "none", "/sys/kernel/btf"], check=True)
    os.environ["EBPF_AGENT_SENSOR"] = "bcc"
    command = [sys.executable, "-m", "ebpf_agent", "doctor"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.fixture(scope="session")
def running_daemon(doctor):
    running = Daemon(Path(tempfile.mkdtemp()))
    running.start()
    yield running
    assert running.stop() == 0
