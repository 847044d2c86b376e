from contextlib import closing

import pytest

from ebpf_agent.audit.store import Store


@pytest.fixture
def path(tmp_path):
    (directory := tmp_path / "odd ?#% name").mkdir()
    return directory / "events.db"


@pytest.fixture
def store(path):
    with closing(Store(path)) as store:
        yield store


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr("ebpf_agent.audit.index.MAX_RECORDS", 50)
