"""Rebuilds from /proc the trails of the processes that are older than the programs."""

import json
import logging
import os
import re
import socket
import stat
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path

import psutil

from ebpf_agent.agents.discovery import abi, trails
from ebpf_agent.agents.discovery.abi import Sense, Sign
from ebpf_agent.agents.discovery.clues import Catalogue, mapped
from ebpf_agent.agents.processes import link
from ebpf_agent.agents.workloads import Workload
from ebpf_agent.kernel.libbpf import Handle

_PATIENCE = 60  # seconds, for the list of connections
_SCRIPT_BYTES = 1 << 18
_IMPORTS = re.compile(rb"^[ \t]*(?:from|import)[ \t]+([\w.]+)", re.MULTILINE)
_REQUIRES = re.compile(rb"""\b(?:from|import|require)[ (]{0,3}["']([@\w./-]+)["']""")
_NOTEWORTHY = -1 << abi.FIRST_CLUE | (Sign.CONTACT | Sign.CLAIM).value

log = logging.getLogger(__name__)


def survey(catalogue: Catalogue, began: int) -> list[abi.Trail]:
    """Parents come first. `began` is when the programs were attached, in nanoseconds since boot."""
    found: dict[int, abi.Trail] = {}
    sockets: dict[int, list[abi.Trail]] = {}
    networks: dict[Path, int] = {}
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):  # it has gone, or is the kernel's
            if process.pid == os.getpid():
                continue
            found[process.pid] = trail = _trail(process, catalogue, began)
            for inode in _look_at_descriptors(trail, catalogue):
                sockets.setdefault(inode, []).append(trail)
                networks[Path(f"/proc/{process.pid}/ns/net").readlink()] = process.pid
    psutil.process_iter.cache_clear()
    if networks:
        _add_connections(sockets, networks.values(), catalogue)
    ordered = sorted(found.values(), key=lambda trail: (trail.start, trail.pid))
    for trail in ordered:
        _relate(trail, found)
    return [t for t in ordered if t.clues.bits & Sign.INTERPRETER or _is_marked(t)]


def is_noteworthy(trail: abi.Trail) -> bool:
    return bool(trail.clues.bits & _NOTEWORTHY)


def _is_marked(trail: abi.Trail) -> bool:
    return is_noteworthy(trail) or bool(trail.environment.bits)


def _trail(process: psutil.Process, catalogue: Catalogue, began: int) -> abi.Trail:
    workload = Workload.of(process.pid)
    start = (trails.start_of(process.pid) or 0) * trails.TICK
    trail = abi.Trail(time=began, start=start, pid=process.pid, uid=workload.uid)
    trail.ancestors[0] = process.ppid()
    bits = catalogue.match_program(workload.program) | Sign.DESCRIBED.value
    script = workload.script
    if bits & Sign.INTERPRETER:
        script = _script(process.cmdline(), link(Path(f"/proc/{process.pid}/cwd")))
        bits |= _loaded(process.pid, script, catalogue)
    bits |= catalogue.match_program(os.path.realpath(script)) & _NOTEWORTHY if script else 0
    bits |= catalogue.match_program(script) & _NOTEWORTHY
    if start + trails.TICK < began:
        bits |= Sign.OLDER.value
    with suppress(psutil.AccessDenied):
        for name, value in process.environ().items():
            if matched := catalogue.match(Sense.VARIABLE, os.fsencode(f"{name[:100]}=")):
                trail.environment.add(matched)
            if matched & Sign.CLAIM:
                trail.claim = os.fsencode(f"{name}={value}")[: abi.MAX_CLAIM - 1]
                bits |= Sign.CLAIM.value
    trail.clues.add(bits)
    paths = workload.program, script, workload.cgroup
    trail.program, trail.script, trail.cgroup = (
        os.fsencode(path)[1 - abi.MAX_KEPT_PATH :] for path in paths
    )
    return trail


def _script(command: list[str], cwd: str) -> str:
    """An interpreter's script or module, but never code, which may hold secrets."""
    option = ""
    for word in command[1:]:
        if re.fullmatch("-[cep].*|-[^-]*[cep]|-|--eval.*|--print.*", word, re.DOTALL):
            break
        if word and not word.startswith("-") and option not in ("-W", "-X", "-r"):
            return word if re.fullmatch("-[^-]*m", option) else os.path.normpath(Path(cwd, word))
        option = word
    return ""


def _loaded(pid: int, script: str, catalogue: Catalogue) -> int:
    """Its imports are past. What is left is mapped code, and what its script says it imports."""
    bits = 0
    maps = Path(f"/proc/{pid}/maps").read_bytes()
    for path in set(re.findall(rb" (/.*-packages/.*\.so)$", maps, re.MULTILINE)):
        bits |= catalogue.match_file(Sense.IMPORT, os.fsdecode(path))
    modules = {script} if script and not script.startswith("/") else set()
    with suppress(OSError):
        if script.startswith("/"):
            source = _source(file := Path(f"/proc/{pid}/root{script}"))
            for name in set(map(os.fsdecode, _REQUIRES.findall(source))):
                bits |= catalogue.match_file(Sense.READ, f"node_modules/{name}")
            for name in set(map(os.fsdecode, _IMPORTS.findall(source))):
                own = file.parent / name.partition(".")[0]
                if not own.exists() and not Path(f"{own}.py").exists():
                    modules.add(name)
    for name in modules:
        bits |= catalogue.match_file(Sense.IMPORT, f"site-packages/{name.replace('.', '/')}")
    return bits


def _source(path: Path) -> bytes:
    """The name is the process's own choice, so it is opened only once it proves a plain file."""
    with Handle(os.open(path, os.O_PATH)) as handle:
        status = os.fstat(handle.fd)
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            return b""
        with Path(f"/proc/self/fd/{handle.fd}").open("rb") as file:
            return file.read(_SCRIPT_BYTES)


def _look_at_descriptors(trail: abi.Trail, catalogue: Catalogue) -> Iterator[int]:
    """Notes the files that it has open for writing, and yields the inodes of its TCP sockets."""
    for entry in list(Path(f"/proc/{trail.pid}/fd").iterdir()):
        with suppress(OSError):
            target = os.readlink(entry)  # noqa: PTH115 (it need not be a path)
            if target.startswith("socket:["):
                if os.getxattr(entry, "system.sockprotoname").startswith(b"TCP"):
                    yield int(target[8:-1])
            elif "/." in target and entry.lstat().st_mode & stat.S_IWUSR:
                trail.clues.add(catalogue.match_file(Sense.WRITE, target))


def _add_connections(
    sockets: dict[int, list[abi.Trail]], pids: Iterable[int], catalogue: Catalogue
) -> None:
    command = [sys.executable, "-P", "-m", f"{__package__}.peers", *map(str, pids)]
    try:
        connections = json.loads(subprocess.check_output(command, timeout=_PATIENCE))
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("can't list the connections of older processes: %s", error)
        return
    names = _names(catalogue, {port for _, _, port in connections})
    for inode, address, port in connections:
        packed = mapped(ip_address(address).packed)
        name = names.get((packed, port), "")
        contact = catalogue.match_endpoint(name or ip_network(address), port)
        for trail in sockets.get(inode, ()):
            trail.clues.add(contact | Sign.CONNECTED.value)
            if contact:
                trail.host, trail.port = name.encode(), port
                trail.address = type(trail.address).from_buffer_copy(packed)


def _names(catalogue: Catalogue, ports: set[int]) -> dict[tuple[bytes, int], str]:
    """Of the listed endpoints only: the built-in hosts share their addresses with other sites."""
    names = {}
    for name, port in catalogue.endpoints:
        with suppress(OSError):
            if isinstance(name, str) and port in ports:
                for *_, (address, *_) in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM):
                    names[mapped(ip_address(address).packed), port] = name
    return names


def _relate(trail: abi.Trail, found: dict[int, abi.Trail]) -> None:
    """Does for a child and its parent what the kernel would have done at its exec."""
    for index in range(1, abi.MAX_ANCESTORS):
        if above := found.get(trail.ancestors[index - 1]):
            trail.ancestors[index] = above.ancestors[0]
    parent = found.get(trail.ancestors[0])
    if trail.clues.bits & Sign.CLAIM and not (parent and parent.clues.bits & Sign.CLAIM):
        trail.clues.add(Sign.FIRST_CLAIMANT.value)
    if not parent or not is_noteworthy(parent):
        return
    parent.clues.add(trail.environment.bits & ~parent.environment.bits & -1 << abi.FIRST_CLUE)
    if not trail.clues.bits & Sign.SHELL:
        trail.owner, trail.branch = parent.pid, trail.pid
    elif not trail.script:
        parent.shells = min(parent.shells + 1, abi.ENOUGH_SHELLS)
        parent.shells_since_contact = parent.shells if parent.clues.bits & Sign.CONTACT else 0
