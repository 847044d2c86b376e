"""One daemon serves all the tests of a guest."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

# Forked children never use gRPC, and its fork handlers would only get in their way.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

from tests.kernel.decider import Decider
from tests.kernel.harness import ALICE, BOB, Daemon

TEST_SECONDS = 900


@pytest.fixture(scope="session", autouse=True)
def guest():
    if not os.environ.get("THROWAWAY_GUEST"):
        pytest.exit("the kernel tests change their host; run them with ./dev test", returncode=1)
    os.umask(0)
    for name, uid in ("alice", ALICE), ("bob", BOB):
        with Path("/etc/passwd").open("a") as users:
            users.write(f"{name}:x:{uid}:{uid}::/home/{name}:/bin/sh\n")
        Path("/home", name).mkdir(0o755, exist_ok=True)
        os.chown(Path("/home", name), uid, uid)


@pytest.fixture(scope="session")
def running_daemon(guest):
    daemon = Daemon(Path(tempfile.mkdtemp()))
    daemon.start()
    yield daemon
    assert daemon.stop() == 0


@pytest.fixture
def daemon(running_daemon):
    """The daemon, with no agents, and showing only this test's events."""
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hung"))
    signal.alarm(TEST_SECONDS)
    running_daemon.mark = time.time_ns()
    yield running_daemon
    signal.alarm(0)
    if running_daemon.process.poll() is not None:
        running_daemon.start()
    running_daemon.end_agents()


@pytest.fixture
def decider():
    with Decider() as decider:
        yield decider


@pytest.fixture
def tmp():
    """A directory that every user may write to."""
    directory = Path(tempfile.mkdtemp(dir="/srv"))
    directory.chmod(0o777)
    yield directory
    subprocess.run(["rm", "-rf", directory], check=False)


@pytest.fixture(scope="session")
def probe():
    """Builds a program of tests/kernel/probes, and returns its path."""
    built = Path(tempfile.mkdtemp(dir="/srv"))
    built.chmod(0o755)

    def build(name, *flags):
        source, output = Path(__file__).parent / "probes" / f"{name}.c", built / name
        if not output.exists():
            subprocess.run(["gcc", "-O0", "-o", output, source, *flags], check=True)
            output.chmod(0o755)
        return output

    yield build
    shutil.rmtree(built)


API_USER = """
import json, os, sys
from ebpf_agent.api import client
from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.errors import Error
os.setuid(int(sys.argv[1]))
for call in sys.argv[2:]:
    try:
        with (client.connect() if "api." in call else open("/dev/null")) as api:
            answer = eval(call)
    except Error as error:
        answer = type(error).__name__
    print(json.dumps(answer))
"""


@pytest.fixture
def as_user():
    """Evaluates expressions that use `api` in a new interpreter, since gRPC can't be forked."""

    def evaluate(uid, *calls):
        output = subprocess.check_output([sys.executable, "-c", API_USER, str(uid), *calls])
        return list(map(json.loads, output.splitlines()))

    return evaluate
