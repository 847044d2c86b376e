"""Every mirror in abi.py, against what the compiler made of abi.h."""

import ctypes
import enum
import re
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from ebpf_agent import abi, kernel
from ebpf_agent.audit.records import HEADER

HEADER_FILE = Path(__file__).parents[2] / "bpf/abi.h"
MIRRORS = {
    re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): value
    for name, value in vars(abi).items()
    if isinstance(value, type) and value.__module__ == abi.__name__
}


def attribute(entry, name):
    value = entry.attributes[f"DW_AT_{name}"].value
    return value.decode() if isinstance(value, bytes) else value


def size_of(entry):
    if "DW_AT_byte_size" in entry.attributes:
        return attribute(entry, "byte_size")
    size = size_of(entry.get_DIE_from_attribute("DW_AT_type"))
    for dimension in entry.iter_children():
        size *= attribute(dimension, "count")
    return size


@pytest.fixture(scope="module", params=["lsm", "fmod_ret"])
def compiled(request):
    """The object's structs and enums by name."""
    with (Path(kernel.__file__).parent / f"{request.param}.bpf.o").open("rb") as file:
        [unit] = ELFFile(file).get_dwarf_info().iter_CUs()
        yield {
            attribute(entry, "name"): entry
            for entry in unit.iter_DIEs()
            if entry.tag in ("DW_TAG_structure_type", "DW_TAG_enumeration_type")
            and "DW_AT_name" in entry.attributes
        }


def constants(entry):
    return {
        attribute(each, "name"): attribute(each, "const_value") for each in entry.iter_children()
    }


def test_everything_in_the_header_has_a_mirror():
    declared = re.findall(r"^(?:struct|enum) (\w+) \{", HEADER_FILE.read_text(), re.MULTILINE)
    assert set(declared) == {*MIRRORS, "limit"}


def test_limits(compiled):
    limits = {name: value for name, value in vars(abi).items() if name.isupper()}
    assert limits == constants(compiled["limit"])


@pytest.mark.parametrize("name", [n for n, m in MIRRORS.items() if issubclass(m, enum.Enum)])
def test_enum(compiled, name):
    prefix = name.split("_")[0].upper() + "_"
    theirs = {key.removeprefix(prefix): value for key, value in constants(compiled[name]).items()}
    assert {key: int(value) for key, value in MIRRORS[name].__members__.items()} == theirs


@pytest.mark.parametrize("name", [n for n, m in MIRRORS.items() if issubclass(m, ctypes.Structure)])
def test_struct(compiled, name):
    mirror = MIRRORS[name]
    ours = [(n, getattr(mirror, n).offset, ctypes.sizeof(kind)) for n, kind in mirror._fields_]
    theirs = [
        (attribute(field, "name"), attribute(field, "data_member_location"), size_of(field))
        for field in compiled[name].iter_children()
    ]
    assert ours == theirs
    assert sum(size for *_, size in ours) == size_of(compiled[name]), "it has an unnamed hole"


def test_the_fast_reader_of_events():
    values = tuple(range(1, len(abi.Event._fields_)))
    assert HEADER.unpack(bytes(abi.Event(*values))) == values
