"""What Vagrant does inside a machine, with the guest standing in for the box."""

from pathlib import Path

from ebpf_agent.kernel import pins
from tests.hosts.machine import CHECKOUT, sh
from tools.here import MARK

PROVISION = CHECKOUT / "vagrant/provision.sh"
KERNEL_TEST = "tests/kernel/test_selectors.py::test_a_container_is_governed_but_not_its_runtime"


def refuses(*command):
    done = sh("./dev", *command, "--here", cwd=CHECKOUT, check=False)
    return done.returncode == 125 and "nothing has marked it as throwaway" in done.stdout


def test_only_a_provisioned_machine_runs_tests_on_its_own_kernel():
    assert sh(PROVISION, CHECKOUT, "root", check=False).returncode == 2
    assert refuses("demo")
    MARK.write_text("the ID of another machine\n")
    assert refuses("test", KERNEL_TEST)

    sh(PROVISION, "--throwaway", CHECKOUT, "root")
    users, was_loaded = Path("/etc/passwd").read_text(), pins.DIRECTORY.exists()
    assert "1 passed" in sh("./dev", "test", "--here", KERNEL_TEST, cwd=CHECKOUT).stdout
    assert (Path("/etc/passwd").read_text(), pins.DIRECTORY.exists()) == (users, was_loaded)
