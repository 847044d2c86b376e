"""systemd, the installer, and the daemon as a service."""

import subprocess
import sys
from contextlib import contextmanager
from errno import EACCES
from pathlib import Path

from tests.kernel.harness import ALICE, Daemon, deny_file, make, write
from tests.kernel.test_restarts import hammer

CHECKOUT = Path(__file__).parents[2]
UNITS = Path("/etc/systemd/system")


def sh(*command, check=True, **options):
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600, **options
    )
    assert not (check and done.returncode), done.stdout
    return done


def systemctl(*arguments, **options):
    return sh("systemctl", *arguments, **options)


def show(unit, name):
    return systemctl("show", "--value", f"--property={name}", unit).stdout.strip()


def define(name, text):
    """Writes a unit or a drop-in."""
    path = make(UNITS / name, text, 0o644)
    systemctl("daemon-reload")
    return path


def install(*arguments, **options):
    return sh(sys.executable, CHECKOUT / "deploy/install.py", *arguments, **options)


class Service(Daemon):
    def __init__(self):
        self.policy_file = Path("/etc/ebpf-agent/policy.yaml")

    def show(self, name):
        return show("ebpf-agent", name)

    @property
    def pid(self):
        return int(self.show("MainPID"))

    @contextmanager
    def never_lapsing(self, tmp):
        """Fails if an agent gets a forbidden file meanwhile, or if a refusal is not recorded."""
        key, note = make(tmp / "key"), make(tmp / "note")
        self.rules(deny_file(key))
        with self.agent(lambda: hammer(key, note, tmp / "stop"), uid=ALICE) as loop:
            loop.start_step()
            yield
            write(tmp / "stop")
            results = loop.result()
        assert set(results) == {(EACCES, 0)}
        assert sum(event["count"] for event in self.events(target=key)) == results.total()
