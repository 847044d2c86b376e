"""The real sockets and the real command, in front of a daemon that lives in memory."""

import asyncio
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from ebpf_agent import paths
from ebpf_agent.api import notices, peers, server
from ebpf_agent.api.backend import Affected, AgentInfo, Status
from ebpf_agent.audit.event import Event
from ebpf_agent.audit.store import Store
from ebpf_agent.errors import InputError, NotFoundError
from ebpf_agent.policy.compiler import compile_policy


class MemoryBackend:
    def __init__(self):
        self.state = Status("lsm", True, "n1", "9c1e", None, "", 1, 12, 0, 0, 0, "0.1.0", 1)
        self.running = []  # (owner, agent)
        self.agent_pids = set()
        self.requests = []
        self.unflushed = []
        self.failure = None
        self.policy = None
        self._appended = asyncio.Event()

    def is_agent(self, caller):
        return caller.pid in self.agent_pids

    def agent_of(self, caller):
        """The agent that was last made of the caller, or else of its nearest ancestor."""
        process = psutil.Process(caller.pid)
        for pid in (each.pid for each in (process, *process.parents())):
            if found := [agent for _, agent in self.running if agent.pids == [pid]]:
                return found[-1]
        return None

    def status(self):
        return self.state

    def agents(self, owner):
        return [agent for uid, agent in self.running if owner in (None, uid)]

    def enrol(self, caller, request):
        parent = self.agent_of(caller)
        agent = self.register(caller, caller.pid, request, under=parent)
        self.act(agent, op="start", target=request.profile)
        return agent

    def register(self, caller, pid, request, under=None):
        if self.failure:
            raise self.failure
        if request.profile != "baseline":
            raise InputError(f"there is no profile {request.profile!r}")
        self.requests.append((pid, request))
        return self.add(request.id, caller.uid, under, pids=[pid], workspace=request.workspace)

    async def kill(self, name, caller):
        found = [agent for agent in self.agents(caller.uid or None) if agent.id == name]
        if not found:
            raise NotFoundError(f"no agent is called {name}")
        return Affected([agent.instance for agent in found], len(found))

    async def reload(self):
        if self.failure:
            raise self.failure
        return self.state

    async def policy_as_filed(self):
        if policy := self.policy:
            return policy, compile_policy(policy, {p: n for n, p in enumerate(policy.profiles)})
        return None

    def flush(self):
        events, self.unflushed = self.unflushed, []
        if events:
            self.store.append(events)
            self._appended.set()
            self._appended.clear()

    async def stored(self):
        await self._appended.wait()

    def add(self, id, owner=0, under=None, **fields):
        agent = AgentInfo(
            id=id,
            instance=f"{len(self.running):04x}",
            parent=under and under.id,
            parent_instance=under and under.instance,
            lineage=[*(under.lineage if under else []), id],
            profile="baseline",
            team=None,
            identity="assigned",
            user="root",
            workspace=None,
            started=time.time_ns(),
            pids=[7],
            evidence=[],
            marks=[],
            profiles=[],
            registrations=[],
        )
        self.running.append((owner, replace(agent, **fields)))
        return self.running[-1][1]

    def happen(self, **fields):
        usual = {"time": time.time_ns(), "node": "n1", "op": "read", "agent": "lead", "owner": 0}
        self.unflushed.append(Event(**usual | {"lineage": ("lead",)} | fields))

    def act(self, agent, **fields):
        """Like `happen`, for an agent that `add` returned."""
        known = {each.instance: (owner, each) for owner, each in self.running}
        ancestors, above = [], agent
        while above.parent_instance:
            above = known[above.parent_instance][1]
            ancestors.insert(0, above.instance)
        self.happen(
            agent=agent.id,
            instance=agent.instance,
            lineage=tuple(agent.lineage),
            ancestors=tuple(ancestors),
            owner=known[agent.instance][0],
            **fields,
        )

    def refuse(self, agent, target="/srv/key", **fields):
        usual = {"verdict": "deny", "rule": "no-keys", "reason": "Not for agents."}
        self.act(agent, target=target, **usual | fields)

    def flush_soon(self):
        self.loop.call_soon_threadsafe(self.flush)


@pytest.fixture
def run_dir(monkeypatch):
    # pytest's own directories can be too deep for a socket's address.
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("EBPF_AGENT_RUN_DIR", directory)
        monkeypatch.setattr(paths, "API_SOCKET", Path(directory, "api.sock"))
        monkeypatch.setattr(paths, "ENROL_SOCKET", Path(directory, "enrol.sock"))
        yield Path(directory)


@pytest.fixture
def daemon(run_dir, tmp_path, monkeypatch):
    """Callers count as the user `daemon.uid`, so that the tests need no privilege."""
    backend = MemoryBackend()
    backend.uid = 0
    identify = peers.identify
    monkeypatch.setattr(peers, "identify", lambda peer: replace(identify(peer), uid=backend.uid))

    async def serve(ready, stop):
        backend.loop, backend._appended = asyncio.get_running_loop(), asyncio.Event()
        with closing(Store(tmp_path / "events.db")) as backend.store:
            async with server.serve(backend, run_dir):
                ready.set()
                await stop.wait()

    def start_up():
        notices._printers.clear()
        ready, stop = threading.Event(), asyncio.Event()
        thread = threading.Thread(target=lambda: asyncio.run(serve(ready, stop)), daemon=True)

        def shut_down():
            if thread.is_alive():
                backend.loop.call_soon_threadsafe(stop.set)
                thread.join()

        backend.shut_down = shut_down
        thread.start()
        assert ready.wait(60)

    backend.start_up = start_up
    start_up()
    yield backend
    backend.shut_down()


class Command:
    """Runs `ebpf-agent`: to its end when called, or in the background with `start`."""

    argv = (sys.executable, "-m", "ebpf_agent")

    def __init__(self):
        self.started = []

    def __call__(self, *arguments, **options):
        options = {"capture_output": True, "text": True, "timeout": 60} | options
        return subprocess.run([*self.argv, *arguments], **options)

    def start(self, *arguments, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen([*self.argv, *arguments], text=True, **pipes | options)
        self.started.append(process)
        return process


@pytest.fixture
def cli(run_dir, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.setenv("PYTHONUTF8", "1")
    command = Command()
    yield command
    for process in command.started:
        with process:
            process.kill()


@pytest.fixture
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait
