"""What leads to a reload, and what holds until it is done."""

import asyncio

import pytest

from ebpf_agent.policy.loader import watch
from ebpf_agent.policy.loader.watch import Watch


def rotate(directory, version):
    """As the kubelet updates a Secret."""
    (directory / version).mkdir(parents=True)
    (directory / version / "token").write_text(version)
    (directory / "..new").symlink_to(version)
    (directory / "..new").replace(directory / "..data")
    return directory / version / "token"


@pytest.fixture
def with_token(policy, tmp_path):
    (tmp_path / "token").symlink_to("volume/..data/token")
    gate = f"{{kind: agentguard, address: '127.0.0.1:9', token_file: {tmp_path}/token}}"
    return lambda: policy(f"version: 1\nprofiles: {{p: {{}}}}\ndeciders: {{gate: {gate}}}")


def test_the_next_version_of_a_volume_is_protected_already(with_token, tmp_path):
    rotate(tmp_path / "volume", "..2027_01_02_03_04_05.1")
    loaded = with_token()
    token = rotate(tmp_path / "volume", "..2027_02_02_03_04_05.2")
    assert loaded.rule("read", token) == "no-daemon-state"
    assert loaded.rule("read", token.with_name("other")) is None


def test_a_secret_that_moves_brings_one_reload(with_token, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_INTERVAL", 0.01)
    monkeypatch.setattr(watch.select, "POLLPRI", 0)  # others' mounts are not our concern
    rotate(tmp_path / "volume", "first")
    files = with_token().policy.decider_files
    watching = Watch(tmp_path / "policy.yaml")
    watching.follow(files)

    async def changes():
        try:
            await asyncio.wait_for(anext(watching.changes()), 0.3)
        except TimeoutError:
            return False
        return True

    assert not asyncio.run(changes())
    token = rotate(tmp_path / "volume", "second")
    assert asyncio.run(changes()) and not watching.is_edited()
    watching.loading()
    assert not asyncio.run(changes())
    assert with_token().rule("read", token) == "no-daemon-state"
    assert watching.is_edited()
