"""Other ways to open, run and send, and ways to change the call after it was checked."""

import os
import shutil
import socket
import subprocess
from errno import EACCES
from pathlib import Path
from socket import AF_INET, SOCK_DGRAM

import pytest

from tests.kernel import linux
from tests.kernel.harness import ALICE, Refused, attempt, deny_file, make, read, spawn
from tests.kernel.test_sockets import connect, serve

pytestmark = pytest.mark.hooks

LOADER = "/lib64/ld-linux-x86-64.so.2"
URING_MODES = ["", "-worker", "-polled"]


def test_every_door_leads_to_the_same_verdict(daemon, tmp, probe):
    doors = probe("doors", "-no-pie")
    files = [make(tmp / "key")], [make(tmp / "note")]
    ports, commands = (["9"], ["10"]), (["/bin/true", "push"], ["/bin/true", "pull"])
    cases = {
        **{f"uring-open{mode}": files for mode in URING_MODES},
        **{f"uring-connect{mode}": ports for mode in URING_MODES},
        **dict.fromkeys(["openat2", "open-by-handle", "open32"], files),
        "socketcall32": ports,
        **dict.fromkeys(["execveat", "execve32"], commands),
    }
    daemon.rules(
        deny_file(tmp / "key"),
        {"connect": {"port": 9}, "action": "deny"},
        {"exec": {"program": "/bin/true", "args": "push"}, "action": "deny"},
    )
    results = daemon.run(
        lambda: {door: [spawn(doors, door, *args) for args in both] for door, both in cases.items()}
    )
    assert results == {door: [EACCES, 0] for door in cases}
    assert len(daemon.violations()) == len(cases)


def test_a_second_thread_gains_nothing_by_flipping_the_call(daemon, tmp, probe):
    races = probe("races")
    make(tmp / "0", "0"), make(tmp / "1", "1")
    daemon.rules(
        deny_file(tmp / "0"),
        {"connect": {"port": 256}, "action": "deny"},
        {"exec": {"program": races, "args": "0"}, "action": "deny"},
    )
    for kind in "open", "connect", "exec":
        output = daemon.run(lambda: subprocess.check_output([races, kind], cwd=tmp))  # noqa: B023
        denied, allowed = map(int, output.split())
        assert (kind, denied, allowed > 0) == (kind, 0, True)
    assert {op for op, *_ in daemon.violations()} == {"read", "connect", "exec"}


def test_many_threads_never_get_in_and_are_never_kept_out(daemon, tmp, probe):
    """This is the test of preemption, in the guest that has `preempt=full`."""
    key, note = make(tmp / "key"), make(tmp / "note")
    daemon.rules(deny_file(key), {"file": {"path": note}, "action": "flag"})
    command = [probe("hammer"), key, note, "48", "200"]
    assert daemon.run(lambda: subprocess.check_output(command)) == b"0 0\n"
    assert sum(event["count"] for event in daemon.events(target=key)) == 48 * 200
    assert not daemon.events(op="gap")


def test_running_without_an_ordinary_exec(daemon, tmp):
    tool = shutil.copy("/bin/true", tmp / "tool")
    allowed = {"exec": {"program": ["/usr/bin/true", LOADER]}, "action": "allow"}
    daemon.rules(allowed, default={"exec": "deny"})

    def from_descriptor(fd):
        return spawn(f"/proc/self/fd/{fd}", pass_fds=[fd])

    def attempts():
        memory = linux.call("memfd_create", "../usr/bin/true", 0)
        os.write(memory, Path(tool).read_bytes())
        through_loader = spawn(LOADER, tool), spawn(LOADER, "/usr/bin/true")
        deleted = os.open(tool, os.O_RDONLY)
        os.unlink(tool)
        return through_loader, from_descriptor(memory), from_descriptor(deleted)

    assert daemon.run(attempts) == ((127, 0), Refused(EACCES), Refused(EACCES))
    assert [target for _, target, _, _ in daemon.violations()] == [
        str(tool),
        "/memfd:../usr/bin/true",
        str(tool),
    ]


@pytest.mark.parametrize("uid", [0, ALICE])
def test_an_excepted_program_lends_its_trust_to_no_library_or_tracer(daemon, tmp, uid):
    key = make(tmp / "key")
    library = "/usr/lib/x86_64-linux-gnu/libm.so.6"
    daemon.rules(deny_file(key, except_program="/usr/bin/cat"))

    def attempts():
        own = shutil.copy(library, tmp / "own.so")
        results = [spawn("/bin/cat", key, env={"LD_PRELOAD": path}) for path in (library, own)]
        linux.call("prctl", 4, 1)
        traced = subprocess.Popen(["cat", key], preexec_fn=lambda: linux.call("ptrace", 0, 0, 0, 0))
        os.waitpid(traced.pid, 0)
        linux.call("ptrace", 17, traced.pid, 0, 0)  # detached, but it may have been altered
        holder = subprocess.Popen(["cat", key, "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        holder.stdout.read(1)
        return [*results, traced.wait(), read(f"/proc/{holder.pid}/mem")]

    assert daemon.run(attempts, uid=uid) == [0, 1, 1, EACCES]


def test_sending_without_connect(daemon):
    daemon.rules({"connect": {"address": "127.0.0.2"}, "action": "deny"})
    with serve(("127.0.0.2", 0)) as shut, serve(("127.0.0.3", 0)) as reachable:

        def send(to):
            return [
                attempt(socket.socket(type=SOCK_DGRAM).sendto, b"x", to),
                attempt(socket.socket(type=SOCK_DGRAM).sendmsg, [b"x"], [], 0, to),
                attempt(socket.socket().sendto, b"x", socket.MSG_FASTOPEN, to),
            ]

        results = daemon.run(lambda: [send(each.getsockname()) for each in (shut, reachable)])
        assert results == [[EACCES] * 3, [0] * 3] and attempt(shut.accept)


def test_sockets_that_hide_their_peers_are_refused_where_peers_matter(daemon):
    kinds = [
        (AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW),
        (socket.AF_PACKET, socket.SOCK_RAW),
        (AF_INET, socket.SOCK_STREAM, socket.IPPROTO_SCTP),
    ]
    daemon.rules({"connect": {"address": "127.0.0.2"}, "action": "deny"})
    assert daemon.run(lambda: [attempt(socket.socket, *kind) for kind in kinds]) == [EACCES] * 3
    assert daemon.run(lambda: attempt(socket.socket, *kinds[0]), profile="baseline") == 0


def test_a_source_route_cannot_take_a_packet_to_a_denied_address(daemon):
    daemon.rules({"connect": {"address": "127.0.0.2"}, "action": "deny"})
    route = bytes([131, 7, 4, 127, 0, 0, 2, 0])
    ttl = (socket.SOL_IP, socket.IP_TTL, (9).to_bytes(4, "little"))

    def attempts():
        sock, to = socket.socket(type=SOCK_DGRAM), ("127.0.0.3", 9)
        return [
            attempt(sock.setsockopt, socket.SOL_IP, socket.IP_OPTIONS, route),
            attempt(sock.sendmsg, [b"x"], [ttl, (socket.SOL_IP, socket.IP_RETOPTS, route)], 0, to),
            attempt(sock.sendmsg, [b"x"], [ttl], 0, to),
        ]

    assert daemon.run(attempts) == [EACCES, EACCES, 0]


def test_other_spellings_of_an_address(daemon):
    daemon.rules({"connect": {"address": ["127.0.0.1", "127.0.0.5", "::1"]}, "action": "deny"})

    def attempts():
        bound = socket.socket(AF_INET, SOCK_DGRAM)
        bound.bind(("127.0.0.5", 0))
        spellings = ["::ffff:127.0.0.1", "0.0.0.0", "::ffff:0.0.0.0", "::", "::ffff:127.0.0.2"]
        results = [connect((address, 9), SOCK_DGRAM) for address in spellings]
        return [*results, attempt(bound.connect, ("0.0.0.0", 9))]

    assert daemon.run(attempts) == [EACCES] * 4 + [0, EACCES]
    assert {t for _, t, _, _ in daemon.violations()} == {"127.0.0.1:9", "[::1]:9", "127.0.0.5:9"}
