"""The lsm and fmod_ret sensors: the CO-RE programs, and the daemon's side of their maps."""

import ctypes
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_int, c_uint32

import msgspec

from ebpf_agent import abi, pidfds
from ebpf_agent.errors import Error
from ebpf_agent.kernel import filesystems, host, libbpf
from ebpf_agent.kernel.pins import Pins
from ebpf_agent.kernel.ring import Ring
from ebpf_agent.kernel.sensor import (
    CANARY,
    FORMAT,
    GapListener,
    Sensor,
    Slots,
    check_format,
    text_of,
)
from ebpf_agent.policy.compiler import Compiled
from ebpf_agent.policy.model import Policy

_LASTING_MAPS = (
    *("tags", "scripts", "callers", "askers", "agents", "workspaces", "servers"),
    *("policy", "links", "events", "recorded", "counters"),
    *(
        "watched",
        "watched_counts",
        "resolvers",
        "hosts_files",
        "answers",
        "questions",
        "containers",
    ),
)
_PACKET_PROGRAMS = ("sent", "received")  # how their names end
_OPTIONAL = "optional_"  # and then the kernel function that it needs
_MOVES = f"{_OPTIONAL}__d_move"
_SPLICES = f"{_OPTIONAL}unix_stream_sendpage"
_FIRST = "after_rmdir", _MOVES  # they outdate the names that the others remember
_PREEMPTED_TASKS = 96  # that may be inside a hook at once, beyond one a CPU


class _Origin(msgspec.Struct):
    """What is fixed when the lasting maps are made."""

    format: int
    name: str
    seed: int


class CoreSensor(Sensor):
    def __init__(
        self,
        kind: str,
        origin: str,
        daemon: int,
        programs: libbpf.Object,
        pins: Pins | None,
        stack: ExitStack,
    ) -> None:
        self.kind, self.origin, self.daemon = kind, origin, daemon
        self._programs, self._pins, self._stack = programs, pins, stack
        self.maps = {name: stack.enter_context(programs.map(name)) for name in _LASTING_MAPS}
        self.ring = Ring(self.maps["events"], programs.capacity("events"))
        self.counters = abi.Counters.from_buffer(self.maps["counters"].memory())
        self._agents = Slots.from_buffer(self.maps["agents"].memory(ctypes.sizeof(Slots)))
        self._members = stack.enter_context(programs.programs.pop("members").attach())
        self._reserve = programs.programs.pop("reserve")
        self._splices = programs.programs.pop(_SPLICES, None)
        self._links: dict[str, libbpf.Link] = {}
        self.set_clock()

    def own_map(self, name: str) -> libbpf.Map:
        return self._stack.enter_context(self._programs.map(name))

    def own_ring(self, name: str) -> Ring:
        return Ring(self.own_map(name), self._programs.capacity(name))

    def check(self, policy: Policy) -> None:
        """It honours every policy that compiles."""

    async def run(self, on_gap: GapListener) -> None:
        """The kernel needs no help."""

    def attach(self) -> int:
        root = self._stack.enter_context(
            libbpf.Handle(os.open(filesystems.root_cgroup(), os.O_RDONLY))
        )
        for name in sorted(self._programs.programs, key=lambda name: name not in _FIRST):
            try:
                self._link(name, root.fd if name.endswith(_PACKET_PROGRAMS) else None)
            except OSError as error:
                raise Error(
                    f"the kernel would not attach {name}: {error.strerror}. "
                    "Run `ebpf-agent doctor`."
                ) from error
        self._prove()
        self._pin_links()
        return len(self._links)

    def _link(self, name: str, cgroup: int | None = None) -> None:
        self._links[name] = self._stack.enter_context(self._programs.programs[name].attach(cgroup))

    def _pin_links(self) -> None:
        if self._pins:
            self._pins.replace_links(self._links)

    def _see_splices(self) -> None:
        """That hook slows every read and write on the host, so it waits until a rule needs it."""
        if self._splices and _SPLICES not in self._links:
            self._programs.programs[_SPLICES] = self._splices
            if self._links:
                self._link(_SPLICES)
                self._pin_links()

    def _prove(self) -> None:
        """A process whose tag names no agent may open nothing."""
        ready, go = os.pipe()
        if not (canary := os.fork()):
            try:
                os.close(go)
                os.read(ready, 1)
                os.open("/", os.O_RDONLY)
            except PermissionError:
                os._exit(0)
            finally:
                os._exit(1)
        with libbpf.Handle(ready), libbpf.Handle(go), libbpf.Handle(pidfds.open(canary)) as pidfd:
            self.set_tag(pidfd.fd, abi.Tag(instance=CANARY))
        if os.waitpid(canary, 0)[1]:
            raise Error(f"the {self.kind} sensor is attached, but let its canary through")

    def skipped_hooks(self) -> int:
        return sum(program.misses() for program in self._programs.programs.values())

    def install(self, generation: int, era: int, policy: Policy, compiled: Compiled) -> None:
        if any(
            rule.when_marked and rule.ops & 1 << abi.Op.UNIX_CONNECT for rule in compiled.entries
        ):
            self._see_splices()
        wanted = set()
        for (device, inode), names in policy.links.items():
            for index, name in enumerate(names):
                key = abi.LinkKey(inode, device, index)
                self.maps["links"].set(key, text_of(name))
                wanted.add(bytes(key))
        with libbpf.Map.cell(ctypes.sizeof(abi.Tables)) as cell:
            tables = abi.Tables.from_buffer(cell.memory())
            compiled.write(tables)
            tables.generation, tables.era = generation, era
            self.maps["policy"].set(c_uint32(0), c_int(cell.fd))
        for key in list(self.maps["links"].keys(abi.LinkKey)):
            if bytes(key) not in wanted:
                self.maps["links"].discard(key)

    def reserve(self) -> int:
        self._reserve.run(number := c_uint32())
        return number.value

    def forks(self, instance: int) -> int:
        return int(self.agent(instance).forks)

    def tag(self, pidfd: int) -> abi.Tag | None:
        return self.maps["tags"].get(c_int(pidfd), abi.Tag)

    def set_tag(self, pidfd: int, tag: abi.Tag) -> None:
        self.maps["tags"].set(c_int(pidfd), tag)

    def members(self) -> list[abi.Member]:
        data = self._members.iterate()
        return list((abi.Member * (len(data) // ctypes.sizeof(abi.Member))).from_buffer_copy(data))


@contextmanager
def load(kind: str, facts: abi.Host, pins: Pins | None) -> Iterator[Sensor]:
    """Loads the programs, onto the maps of an earlier daemon if `pins` has any."""
    origin = _origin(pins)
    facts.seed = origin.seed
    facts.scratch_count = os.sysconf("SC_NPROCESSORS_CONF") + (
        _PREEMPTED_TASKS if host.is_preemptible(facts) else 4
    )
    with ExitStack() as stack:
        programs = stack.enter_context(libbpf.Object(kind))
        _leave_out_absent_hooks(programs)
        facts.sees_moves = _MOVES in programs.programs
        programs.set_constants(".rodata.host", facts)
        programs.resize("scratches", facts.scratch_count)
        for name in _LASTING_MAPS:
            if pins and (existing := pins.map(name)):
                programs.reuse(name, stack.enter_context(existing))
        try:
            programs.load()
        except libbpf.LoadError as error:
            raise Error(
                f"the kernel refused the {kind} sensor ({error}). Use a kernel that the manual "
                "lists, and report this one."
            ) from error
        sensor = CoreSensor(kind, origin.name, facts.daemon, programs, pins, stack)
        if pins:
            for name, new in sensor.maps.items():
                pins.keep_map(name, new)
        yield sensor


def _origin(pins: Pins | None) -> _Origin:
    origin = _Origin(FORMAT, secrets.token_hex(8), secrets.randbits(64) | 1)
    if not pins:
        return origin
    for earlier in pins.notes.read("origin", _Origin):
        check_format(earlier.format)
        return earlier
    pins.notes.write("origin", origin)
    return origin


def _leave_out_absent_hooks(programs: libbpf.Object) -> None:
    optional = {
        name.removeprefix(_OPTIONAL): name
        for name in programs.programs
        if name.startswith(_OPTIONAL)
    }
    for function in optional.keys() - libbpf.kernel_functions(set(optional)):
        programs.leave_out(optional[function])
