"""The installer, on a host that has the service already."""

from errno import EACCES
from pathlib import Path

from deploy import install as installer
from ebpf_agent.kernel import pins
from tests.hosts.machine import UNITS, install
from tests.kernel.harness import ALICE, deny_file, make, read
from tools.programs.hosts import WHEELS


def test_a_refused_upgrade_touches_nothing(daemon, tmp):
    pid = daemon.pid
    assert "one wheel of ebpf-agent, and has 0" in install("--wheels", tmp, check=False).stdout
    assert "with sudo" in install("--uninstall", user=ALICE, check=False).stdout
    assert daemon.pid == pid and not installer.NEXT.exists()


def test_an_upgrade_keeps_the_policy_the_agents_and_the_log(daemon, tmp):
    pid, leftover = daemon.pid, make(installer.HOME / "leftover")
    with daemon.never_lapsing(tmp):
        policy = daemon.policy_file.read_text()
        install("--wheels", WHEELS)
        assert daemon.call("status").pid != pid and not leftover.exists()
        assert daemon.policy_file.read_text() == policy
    assert list(Path("/opt").glob("ebpf-agent*")) == [installer.HOME]


def test_uninstalling_unloads(daemon, tmp):
    key = make(tmp / "key")
    daemon.rules(deny_file(key))
    with daemon.agent(lambda: read(key), lambda: read(key)) as agent:
        assert agent.step() == EACCES
        install("--uninstall")
        assert agent.step() == 0
    assert daemon.show("LoadState") == "not-found" and not pins.DIRECTORY.exists()
    places = ["/opt", "/usr/local/bin", UNITS / "basic.target.wants"]
    assert not [left for place in places for left in Path(place).glob("ebpf-agent*")]
    assert daemon.policy_file.exists() and Path("/var/lib/ebpf-agent/events.db").exists()
    install("--uninstall")
