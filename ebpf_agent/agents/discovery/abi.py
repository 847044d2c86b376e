"""Mirrors of bpf/sightings.h, which explains every field."""

from ctypes import Structure, c_char, c_uint8, c_uint16, c_uint32, c_uint64
from enum import IntEnum, IntFlag

from ebpf_agent import abi

MAX_CLUES = 1024
FIRST_CLUE = 64
MAX_PATTERN_CELLS = 1 << 17
MAX_ANCESTORS = 16
MAX_KEPT_PATH = 512
MAX_CLAIM = 160
MAX_PIDS = 1 << 22
ENOUGH_SHELLS = 2


class Sign(IntFlag):
    INTERPRETER = 1
    SHELL = 2
    CONTACT = 4
    CALL = 8
    CLAIM = 16
    FIRST_CLAIMANT = 32
    CONNECTED = 64
    SHEBANG = 128
    DESCRIBED = 256
    OLDER = 512


class Sense(IntEnum):
    PROGRAM = 0
    VARIABLE = 1
    IMPORT = 2
    READ = 3
    WRITE = 4
    HOST = 5
    ENDPOINT = 6
    REQUEST = 7
    SOCKET = 8
    COUNT = 9


class Clues(Structure):
    _fields_ = (("words", c_uint64 * (MAX_CLUES // 64)),)

    @property
    def bits(self) -> int:
        return int.from_bytes(self, "little")

    def add(self, bits: int) -> None:
        words = (self.bits | bits).to_bytes(MAX_CLUES // 8, "little")
        memoryview(self).cast("B")[:] = words


class Patterns(Structure):
    _fields_ = (
        ("sightings_lost", c_uint64),
        ("starts", c_uint32 * Sense.COUNT),
        ("pad", c_uint32),
        ("heritable", Clues),
        ("openers", c_uint8 * (MAX_PIDS // 8)),
        ("cells", c_uint32 * (2 * MAX_PATTERN_CELLS)),
    )


class Trail(Structure):
    _fields_ = (
        ("time", c_uint64),
        ("start", c_uint64),
        ("clues", Clues),
        ("environment", Clues),
        ("pid", c_uint32),
        ("uid", c_uint32),
        ("instance", c_uint32),
        ("owner", c_uint32),
        ("hops", c_uint32),
        ("branch", c_uint32),
        ("last_branch", c_uint32),
        ("shells", c_uint16),
        ("shells_since_contact", c_uint16),
        ("ancestors", c_uint32 * MAX_ANCESTORS),
        ("address", abi.Address),
        ("port", c_uint32),
        ("pad", c_uint32),
        ("host", c_char * abi.MAX_HOST),
        ("claim", c_char * MAX_CLAIM),
        ("program", c_char * MAX_KEPT_PATH),
        ("script", c_char * MAX_KEPT_PATH),
        ("cgroup", c_char * MAX_KEPT_PATH),
    )
