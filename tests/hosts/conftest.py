"""A guest in which systemd is process 1, and the daemon is installed as a user installs it."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # forked children never use gRPC

from tests.hosts.machine import Service, install, sh
from tools.programs.hosts import WHEELS

TEST_SECONDS = 300


@pytest.fixture(scope="session", autouse=True)
def guest():
    if not os.environ.get("THROWAWAY_GUEST") or Path("/proc/1/comm").read_text() != "systemd\n":
        pytest.exit("these tests change their host; run ./dev test tests/hosts", returncode=1)
    # The installer refuses an interpreter that a user owns, as the developer may.
    python = Path(sys.executable).resolve()
    for path in python, *python.parents:
        os.chown(path, 0, 0)
    # Compiling every module ahead of time would take an emulator minutes.
    os.environ |= {"PIP_CONFIG_FILE": os.devnull, "PIP_COMPILE": "0"}


@pytest.fixture(autouse=True)
def deadline():
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hung"))
    signal.alarm(TEST_SECONDS)
    yield
    signal.alarm(0)


@pytest.fixture
def daemon():
    """The installed daemon. A failure shows its journal."""
    service = Service()
    if service.show("LoadState") != "loaded":
        install("--wheels", WHEELS, umask=0o077)
    service.mark = time.time_ns()
    yield service
    print(sh("journalctl", "--no-pager", f"--since=@{service.mark // 10**9}").stdout)


@pytest.fixture
def tmp():
    directory = Path(tempfile.mkdtemp(dir="/srv"))
    directory.chmod(0o777)
    return directory
