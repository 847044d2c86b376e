"""How the installer swaps versions, with a stand-in for systemctl. tests/hosts has the real one."""

import os

import pytest

from deploy import install as installer

# `start` runs the installed command, and only a start that works is remembered.
SYSTEMCTL = """\
#!/bin/sh
case $1 in
start) {home}/bin/ebpf-agent >{running} || {{ rm {running}; exit 1; }} ;;
stop) rm -f {running} ;;
esac
"""


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def running(tmp_path, monkeypatch):
    """A file with what the running version has printed."""
    for name in "HOME", "NEXT", "PREVIOUS", "LINK", "UNIT":
        monkeypatch.setattr(installer, name, tmp_path / name)
    running = tmp_path / "running"
    script(tmp_path / "bin/systemctl", SYSTEMCTL.format(home=installer.HOME, running=running))
    script(tmp_path / "bin/journalctl", "#!/bin/sh\n")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return running


def switch(version, status=0):
    text = f"#!/bin/sh\necho {version} {installer.NEXT}\nexit {status}\n"
    script(installer.NEXT / installer.COMMAND, text)
    installer.switch(f"unit {version}")


def assert_in_service(running, version):
    assert running.read_text() == f"{version} {installer.HOME}\n"
    assert installer.UNIT.read_text() == f"unit {version}"
    assert installer.LINK.samefile(installer.HOME / installer.COMMAND)
    assert not installer.PREVIOUS.exists()


def test_an_upgrade_replaces_everything(running):
    switch(1)
    (installer.HOME / "leftover").touch()
    switch(2)
    assert_in_service(running, 2)
    assert not (installer.HOME / "leftover").exists()


def test_a_version_that_does_not_start_is_taken_back(running):
    switch(1)
    with pytest.raises(installer.InstallError, match="systemctl start"):
        switch(2, status=1)
    assert_in_service(running, 1)


def test_a_first_version_that_does_not_start_leaves_no_service(running):
    with pytest.raises(installer.InstallError, match="systemctl start"):
        switch(1, status=1)
    assert not installer.UNIT.exists() and not installer.LINK.exists()
    switch(2)
    assert_in_service(running, 2)
