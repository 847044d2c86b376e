"""`./dev stress`. One daemon serves all the tests, with its log on a disk of its own."""

import os
import signal
import subprocess
import time

import pytest

from bench.daemon import Daemon
from tests.kernel.conftest import TEST_SECONDS, decider, guest  # noqa: F401 (fixtures)


def pytest_addoption(parser):
    parser.addoption("--scale", type=float, default=1, help="of the longest tests' sizes")


@pytest.fixture
def scaled(request):
    return lambda size: int(size * request.config.getoption("scale"))


@pytest.fixture(scope="session")
def running_daemon(guest):  # noqa: F811
    daemon = Daemon()
    daemon.state_dir.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g", "log", daemon.state_dir], check=True)
    daemon.start()
    assert daemon.call("status").sensor == os.environ["EXPECTED_SENSOR"]
    yield daemon
    assert daemon.stop() == 0


@pytest.fixture
def daemon(running_daemon):
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hung"))
    signal.alarm(2 * TEST_SECONDS)
    running_daemon.set_rules()
    running_daemon.mark = time.time_ns()
    yield running_daemon
    signal.alarm(0)
    assert running_daemon.process.poll() is None, "the daemon died"
    running_daemon.end_agents()
