"""bcc's own tools watch real agents by other hooks, and see nothing that the log lacks."""

import os
import re
import socket
import subprocess
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.agents import roster
from tests.agents.model import DONE
from tests.kernel.discovering import model  # noqa: F401 (fixture)
from tests.kernel.harness import ALICE, forked, until
from tests.kernel.test_real_agents import prepare
from tools.programs import bcc

pytestmark = [pytest.mark.slow, pytest.mark.soak]  # only the first guest has its kernel's headers

OPTIONS = {"execsnoop": [], "opensnoop": ["-e", "-b", "1024"], "tcpconnect": []}
LINES = {
    "execsnoop": r"^.{16} (?P<pid>\d+) +\S+ +0 (?P<path>\S+)",
    "opensnoop": r"^(?P<pid>\d+) +.{16} +\d+ +0 (?P<flags>[0-7]{8}) (?P<path>.+)",
    "tcpconnect": r"^(?P<pid>\d+) +.{12} [46] +\S+ +(?P<address>\S+) +(?P<port>\d+)",
}


class Witnesses:
    """They watch Alice."""

    def __init__(self, directory, stack):
        self._directory, self._processes, self._own = directory, [], set()
        for name, options in OPTIONS.items():
            with (directory / name).open("w") as output:
                command = [bcc.tool(name), "-u", str(ALICE), *options]
                self._processes.append(subprocess.Popen(command, stdout=output))
            stack.enter_context(self._processes[-1])
            stack.callback(self._processes[-1].kill)

    def catch_up(self):
        """Returns what each has seen since the last call, once it has seen something newer."""
        signs = set()

        def have_seen_a_sign():
            assert all(process.poll() is None for process in self._processes)
            signs.update(forked(_give_a_sign, uid=ALICE))
            time.sleep(2)  # they need both CPUs to compile
            return all(signs & {each["pid"] for each in self._read(name)} for name in LINES)

        until(have_seen_a_sign, patience=300)
        self._own |= signs
        news = {n: [e for e in self._read(n) if e["pid"] not in self._own] for n in LINES}
        self._own |= {each["pid"] for seen in news.values() for each in seen}
        return news

    def _read(self, name):
        text = (self._directory / name).read_text(errors="surrogateescape")
        return [match.groupdict() for match in re.finditer(LINES[name], text, re.MULTILINE)]


def _give_a_sign():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
    with subprocess.Popen(["true"]) as child:
        return str(os.getpid()), str(child.pid)


@pytest.fixture(scope="module")
def witnesses(running_daemon, tmp_path_factory):
    with ExitStack() as stack:
        subprocess.run(["mount", "-t", "debugfs", "none", "/sys/kernel/debug"], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", "/sys/kernel/debug"], check=True)
        witnesses = Witnesses(tmp_path_factory.mktemp("witnesses"), stack)
        witnesses.catch_up()
        yield witnesses


def still_leads_there(name):
    return name.startswith("/") and not name.startswith("/proc/") and Path(name).exists()


def is_among(name, paths):
    """A witness gives the name that was used, and the log gives the real path."""
    name = re.sub(r"^/(oldroot|newroot)(?=/|$)", "", name) or "/"  # as bubblewrap sets up
    if still_leads_there(name):
        return os.path.realpath(name) in paths
    # Where it led is no longer known: it was relative, or one process's own, or has gone.
    last = Path(name).name
    return last in ("", "..", "self") or any(path.endswith(f"/{last}") for path in paths)


def accesses(flags):
    if flags & os.O_PATH:  # it gives no access
        return ()
    return [("read",), ("write",), ("read", "write")][flags & os.O_ACCMODE]


@pytest.mark.parametrize("name", ["phaseo-agent-sdk", "codex"])
def test_the_log_has_all_that_the_witnesses_saw(witnesses, daemon, model, tmp, name):  # noqa: F811
    daemon.rules(extends="baseline", record=["exec", "read", "write", "connect"])
    run = prepare(tmp, "home", model)
    with daemon.agent(lambda: run(roster.COMMANDS[name]), uid=ALICE) as agent:
        output = agent.step()
    assert (tmp / "home/project/done").read_text() == DONE, output
    # The first process was Alice's before it was an agent, and only starts the real one.
    execs, opens, connects = (
        [each for each in seen if each["pid"] != str(agent.pid)]
        for seen in witnesses.catch_up().values()
    )
    print(f"{name}: {len(execs)} execs, {len(opens)} opens, {len(connects)} connects")
    assert len(execs) >= 3 and len(opens) >= 100 and connects

    logged, programs = defaultdict(set), Counter()
    for event in daemon.events():
        logged[event["op"]].add(event["target"])
        programs[str(event["pid"])] += event["count"] if event["op"] == "exec" else 0
    missed = [("exec by", pid) for pid in Counter(each["pid"] for each in execs) - programs]
    # The counts above vouch for a program that was run by a link which has gone.
    lasting = {each["path"] for each in execs if still_leads_there(each["path"])}
    missed += [("exec", path) for path in lasting if not is_among(path, logged["exec"])]
    missed += [
        (op, each["path"])
        for each in opens
        for op in accesses(int(each["flags"], 8))
        if not is_among(each["path"], logged[op])
    ]
    peers = {f"{each['address'].removeprefix('::ffff:')}:{each['port']}" for each in connects}
    missed += [("connect", peer) for peer in peers - logged["connect"]]
    assert not missed, sorted(set(missed))
