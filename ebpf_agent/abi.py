"""Mirrors of bpf/abi.h, which explains every field."""

from ctypes import Structure, c_int32, c_uint8, c_uint16, c_uint32, c_uint64
from enum import IntEnum, IntFlag

MAX_PATH = 4096
MAX_ARGS = 65536
MAX_AGENTS = 8192
MAX_LINEAGE = 11
MAX_BINDINGS = 16
MAX_PROFILES = 256
MAX_LAYERS = 8
MAX_RULES = 8192
MAX_CONDITIONS = 2048
MAX_SELECTORS = MAX_CONDITIONS
KEY_BITS = 3
MAX_CELLS = 1 << 21
MAX_OPS = 16
MAX_HOST = 256
MAX_HOSTS_PER_ADDRESS = 4
MAX_RESOLVERS = 4
MAX_SUFFIXES = 8
MAX_LISTED = 16
MAX_MARKS = 64
RING_SIZE = 16 << 20
WORTH_A_BATCH = 1 << 14
NO_RULE = MAX_RULES - 1


class Op(IntEnum):
    EXEC = 0
    READ = 1
    WRITE = 2
    CONNECT = 3
    LISTEN = 4
    UNIX_CONNECT = 5
    UNIX_LISTEN = 6
    LOOKUP = 7
    RAW_SOCKET = 8
    TRACE = 9
    SIGNAL = 10
    MOUNT = 11
    KERNEL = 12
    MARK = 13


class Action(IntEnum):
    ALLOW = 0
    FLAG = 1
    REVIEW = 2
    ASK = 3
    DENY = 4
    KILL = 5
    KILL_AGENT = 6


class Mode(IntEnum):
    ENFORCE = 0
    OBSERVE = 1
    DISABLED = 2


class Callers(IntEnum):
    ALL = 0
    LISTED = 1
    UNLISTED = 2


class Cell(IntEnum):
    COLUMN_OTHER = 256
    COLUMN_EMIT = 257
    COLUMN_PENDING = 258
    TAG_BITS = 9
    EMITS = 1 << 9
    VALUE_SHIFT = 10


class Automaton(IntEnum):
    ANCHORED = 0
    FLOATING = 1
    WORKSPACE = 2
    ADDRESS = 3
    PORT = 4
    CALLER = 5
    ARGUMENT = 6
    HOST = 7
    HOST_PORT = 8
    LOOKUP = 9
    PROXY = 10
    PROXY_NAME = 11
    SELECTOR = 12
    COUNT = 13


class RuleFlag(IntFlag):
    SPARES_OWN = 1
    UNRECORDED = 2


class Feature(IntFlag):
    MARKS = 1
    SELECTORS = 2
    PODS = 4


class PleaKind(IntEnum):
    ASK = 0
    UNHELD = 1
    PARK = 2
    SIGNALLED = 3
    NEWCOMER = 4
    CONTAINER = 5
    CHANGED = 6


class Route(IntEnum):
    DIRECT = 0
    PROXY = 1
    RESOLVER = 2
    REFUSED = 3


class Key(IntEnum):
    PROGRAM = 0
    USER = 1
    UNIT = 2
    CGROUP = 3
    DIRECTORY = 4
    DID = 5
    NAME = 6
    TEAM = 7


class Role(IntEnum):
    SELECT = 0
    GOVERN = 1
    IGNORE = 2
    LAUNCHER = 3
    CONTAINER = 4
    WIDE = 5


class TagFlag(IntFlag):
    TAINTED = 1
    TRUSTED = 2
    LOADER = 4
    PARKED = 8


class Hold(IntFlag):
    QUARANTINE = 1
    FORKS = 2
    EVERYTHING = 4
    FROZEN_BY_OWNER = 8
    FROZEN_BY_ROOT = 16


class EventFlag(IntFlag):
    OBSERVED = 1
    UNRESOLVED = 2
    TRUNCATED = 4
    SECOND_NAME = 8
    ADDRESS = 16
    HOST = 32
    PACKET = 64
    QUARANTINED = 128
    UNANSWERED = 256
    UNHELD = 512


class Rule(Structure):
    _fields_ = (
        ("ops", c_uint16),
        ("condition", c_uint16),
        ("action", c_uint8),
        ("callers", c_uint8),
        ("args", c_uint8),
        ("flags", c_uint8),
        ("mark", c_uint64),
        ("when_marked", c_uint64),
    )


class Profile(Structure):
    _fields_ = (
        ("mode", c_uint8),
        ("layers", c_uint8),
        ("record", c_uint16),
        ("watches_hosts", c_uint32),
        ("defaults", c_uint16 * MAX_OPS * MAX_LAYERS),
        ("layer_of", c_uint8 * MAX_RULES),
    )


class Selector(Structure):
    _fields_ = (
        ("print", c_uint32),
        ("profile", c_uint16),
        ("role", c_uint8),
        ("needs", c_uint8),
    )


class Tables(Structure):
    _fields_ = (
        ("generation", c_uint32),
        ("era", c_uint32),
        ("pad", c_uint32),
        ("starts", c_uint32 * Automaton.COUNT),
        ("workspace_rules", c_uint32),
        ("features", c_uint32),
        ("selectors", Selector * MAX_SELECTORS),
        ("rules", Rule * MAX_RULES),
        ("cells", c_uint32 * MAX_CELLS),
        ("profiles", Profile * MAX_PROFILES),
    )


class LinkKey(Structure):
    _fields_ = (
        ("inode", c_uint64),
        ("device", c_uint32),
        ("index", c_uint32),
    )


class Text(Structure):
    _fields_ = (
        ("length", c_uint32),
        ("bytes", c_uint8 * MAX_PATH),
    )


class Binding(Structure):
    _fields_ = (
        ("profile", c_uint32),
        ("workspace", c_uint32),
        ("selector", c_uint32),
    )


class Birth(Structure):
    _fields_ = (
        ("time", c_uint64),
        ("pid", c_uint32),
        ("uid", c_uint32),
        ("bindings", c_uint32),
        ("unseen", c_uint32),
    )


class Agent(Structure):
    _fields_ = (
        ("instance", c_uint32),
        ("taken", c_uint32),
        ("view", c_uint32),
        ("doomed", c_uint32),
        ("forks", c_uint32),
        ("holds", c_uint32),
        ("epoch", c_uint32),
        ("share", c_uint32),
        ("birth", Birth),
        ("started", c_uint64),
        ("marks", c_uint64),
        ("observed_marks", c_uint64),
        ("pleaded", c_uint32),
        ("heard", c_uint32),
        ("lineage", c_uint32 * MAX_LINEAGE),
        ("binding_count", c_uint32),
        ("bindings", Binding * MAX_BINDINGS),
    )


class Container(Structure):
    _fields_ = (
        ("deadline", c_uint64),
        ("instance", c_uint32),
        ("pad", c_uint32),
    )


class Tag(Structure):
    _fields_ = (
        ("instance", c_uint32),
        ("flags", c_uint32),
        ("birth", c_uint64),
    )


class Member(Structure):
    _fields_ = (
        ("instance", c_uint32),
        ("pid", c_uint32),
        ("birth", c_uint64),
    )


class Address(Structure):
    _fields_ = (("words", c_uint32 * 4),)


class HostName(Structure):
    _fields_ = (("bytes", c_uint8 * MAX_HOST),)


class Resolvers(Structure):
    _fields_ = (
        ("count", c_uint32),
        ("suffix_count", c_uint32),
        ("addresses", Address * MAX_RESOLVERS),
        ("suffixes", HostName * MAX_SUFFIXES),
    )


class AddressKey(Structure):
    _fields_ = (
        ("scope", c_uint32),
        ("network", c_uint32),
        ("address", Address),
    )


class HostNames(Structure):
    _fields_ = (
        ("count", c_uint32),
        ("names", HostName * MAX_HOSTS_PER_ADDRESS),
    )


class Destination(Structure):
    _fields_ = (
        ("address", Address),
        ("port", c_uint16),
        ("has_address", c_uint8),
        ("route", c_uint8),
        ("host", HostName),
    )


class Event(Structure):
    _fields_ = (
        ("time", c_uint64),
        ("birth", c_uint64),
        ("instance", c_uint32),
        ("generation", c_uint32),
        ("pid", c_uint32),
        ("ppid", c_uint32),
        ("uid", c_uint32),
        ("args_length", c_uint32),
        ("target_length", c_uint16),
        ("program_length", c_uint16),
        ("cwd_length", c_uint16),
        ("rule", c_uint16),
        ("op", c_uint8),
        ("action", c_uint8),
        ("flags", c_uint16),
        ("pad", c_uint32),
    )


class RuleList(Structure):
    _fields_ = (
        ("count", c_uint32),
        ("rules", c_uint16 * MAX_LISTED),
    )


class Plea(Structure):
    _fields_ = (
        ("ticket", c_uint64),
        ("question", c_uint64),
        ("marks", c_uint64),
        ("cookie", c_uint64),
        ("pid", c_uint32),
        ("thread", c_uint32),
        ("root", c_uint32),
        ("kind", c_uint32),
        ("asks", RuleList),
        ("pad", c_uint32),
    )


class Reply(Structure):
    _fields_ = (
        ("until", c_uint64),
        ("allowed", c_uint32),
        ("once", c_uint32),
    )


class Host(Structure):
    _fields_ = (
        ("rename_lock", c_uint64),
        ("mount_lock", c_uint64),
        ("root", c_uint64),
        ("seed", c_uint64),
        ("pid_level", c_uint32),
        ("scratch_count", c_uint32),
        ("preempt_mode", c_int32),
        ("daemon", c_uint32),
        ("sees_moves", c_uint64),
    )


class Counters(Structure):
    _fields_ = (
        ("events_lost", c_uint64),
        ("directory_changes", c_uint64),
        ("answers", c_uint64),
        ("tickets", c_uint64),
        ("answerer", c_uint64),
        ("last_instance", c_uint64),
        ("selected", c_uint64),
        ("boot_time", c_uint64),
        ("events_unstored", c_uint64),
        ("losses_recorded", c_uint64),
        ("events_in_hand", c_uint64),
    )
