"""Every mirror in discovery/abi.py, against what the compiler made of sightings.h."""

import ctypes
import enum
import re

import pytest

from ebpf_agent.agents.discovery import abi
from tests.unit.test_abi import HEADER_FILE, attribute, compiled, constants, size_of  # noqa: F401

# ruff: noqa: F811

MIRRORS = {
    name.lower(): value
    for name, value in vars(abi).items()
    if isinstance(value, type) and value.__module__ == abi.__name__
}


@pytest.mark.parametrize("compiled", ["lsm"], indirect=True)
def test_the_mirrors(compiled):
    header = HEADER_FILE.with_name("sightings.h").read_text()
    declared = re.findall(r"^(?:struct|enum) (\w+) \{", header, re.MULTILINE)
    assert set(declared) == {*MIRRORS, "discovery_limit"}
    limits = {name: value for name, value in vars(abi).items() if name.isupper()}
    assert limits == constants(compiled["discovery_limit"])
    for name, mirror in MIRRORS.items():
        if issubclass(mirror, enum.Enum):
            members = {f"{name.upper()}_{key}": int(v) for key, v in mirror.__members__.items()}
            assert members == constants(compiled[name])
            continue
        ours = [(n, getattr(mirror, n).offset, ctypes.sizeof(kind)) for n, kind in mirror._fields_]
        assert ours == [
            (attribute(field, "name"), attribute(field, "data_member_location"), size_of(field))
            for field in compiled[name].iter_children()
        ]
        assert sum(size for *_, size in ours) == size_of(compiled[name]), "it has an unnamed hole"
