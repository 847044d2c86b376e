"""A real daemon, and real processes that become agents under it."""

import json
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from ebpf_agent.api import client
from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.errors import Error

ALICE, BOB = 4001, 4002
PATIENCE = 60


def attempt(call, *args, **kwargs):
    """The errno that a call fails with, or 0."""
    try:
        call(*args, **kwargs)
    except OSError as error:
        return error.errno
    return 0


def read(path):
    return attempt(lambda: os.close(os.open(path, os.O_RDONLY)))


def write(path):
    return attempt(lambda: os.close(os.open(path, os.O_WRONLY | os.O_CREAT)))


def spawn(*argv, **options):
    """The exit status of a program, or `Refused` if its exec fails."""
    try:
        return subprocess.run(argv, stdout=subprocess.DEVNULL, **options).returncode
    except OSError as error:
        return Refused(error.errno)


@dataclass(frozen=True)
class Refused:
    errno: int


@dataclass(frozen=True)
class Died:
    signal: int


def until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def become(uid):
    if uid:
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)


def make(path, text="content", mode=0o666):
    """A file that any user could reach, were it not for policy."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


class Process:
    """A forked child that runs the functions that it was given, one for each `step`."""

    def __init__(self, *steps, uid=0):
        go, self._go = os.pipe()
        results, sent = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(self._go)
                become(uid)
                with os.fdopen(sent, "wb") as output:
                    for step in steps:
                        if not os.read(go, 1):
                            break
                        pickle.dump(self._outcome(step), output)
                        output.flush()
                    os.read(go, 1)
            finally:
                os._exit(0)
        os.close(go)
        os.close(sent)
        self._results = os.fdopen(results, "rb")
        self._status = None

    @staticmethod
    def _outcome(step):
        try:
            return step()
        except Error as error:
            return error
        except BaseException:
            return AssertionError(traceback.format_exc())

    def start_step(self):
        os.write(self._go, b".")

    def result(self):
        """What the step returned, or how the process died. Raises what the step raised."""
        try:
            outcome = pickle.load(self._results)
        except EOFError:
            return self.wait()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def step(self):
        self.start_step()
        return self.result()

    def wait(self):
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return Died(-self._status) if self._status < 0 else self._status

    def is_alive(self):
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self._status is None and not os.waitid(os.P_PID, self.pid, flags)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)
        self.wait()
        os.close(self._go)
        self._results.close()


def forked(step, uid=0):
    """Runs a function in a child of this process, and returns its result."""
    with Process(step, uid=uid) as child:
        return child.step()


class Daemon:
    def __init__(self, directory):
        self.policy_file = directory / "policy.yaml"
        self.state_dir = directory / "state"
        self.policy_file.write_text("version: 1\n")
        self.process = None
        self.mark = 0

    def start(self):
        options = ["--policy", self.policy_file, "--state-dir", self.state_dir]
        self.process = subprocess.Popen([sys.executable, "-m", "ebpf_agent", "daemon", *options])
        until(self._answers, 3 * PATIENCE)

    def _answers(self):
        assert self.process.poll() is None, "the daemon exited"
        with suppress(Error):
            return self.call("status")

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def call(self, method, *args, **fields):
        with client.connect() as api:
            return getattr(api, method)(*args, **fields)

    def load(self, text):
        """Puts a whole policy in force."""
        draft = self.policy_file.with_suffix(".draft")
        draft.write_text(textwrap.dedent(text))
        draft.replace(self.policy_file)
        return self.call("reload")

    def profiles(self, *, deciders=None, proxies=(), **profiles):
        policy = {"version": 1, "profiles": profiles, "deciders": deciders or {}}
        policy |= {"proxies": proxies} if proxies else {}
        return self.load(yaml.safe_dump(json.loads(json.dumps(policy, default=str))))

    def rules(self, *rules, proxies=(), **settings):
        """Makes these the rules of the profile `test`. They get the ids r0, r1 and so on."""
        numbered = [{"id": f"r{index}", **rule} for index, rule in enumerate(rules)]
        return self.profiles(test={"rules": numbered, **settings}, proxies=proxies)

    def agent(self, *steps, id="tester", profile="test", uid=0, **request):
        """A process that is already an agent, and waits for its first step."""
        process = Process(lambda: enrol(id, profile, **request), *steps, uid=uid)
        try:
            process.record = process.step()
        except BaseException:
            process.__exit__()
            raise
        return process

    def run(self, step, **options):
        """Runs a function as a new agent, and returns its result."""
        with self.agent(step, **options) as process:
            return process.step()

    def events(self, **wanted):
        """This test's events that have these fields."""
        with client.connect() as api:
            lines = [line for batch in api.events(since=self.mark) for line in batch]
        events = map(json.loads, lines)
        return [e for e in events if all(e.get(k) == _plain(v) for k, v in wanted.items())]

    def violations(self):
        """This test's violations, as (op, target, verdict, rule)."""
        return [
            (event["op"], event["target"], event["verdict"], event["rule"])
            for event in self.events()
            if event["verdict"] != "allow" and event["op"] not in ("reload", "kill")
        ]

    def end_agents(self):
        for agent in self.call("agents"):
            if not agent.parent:
                with suppress(Error):
                    self.call("kill", agent.instance)


def cli(*args, **options):
    command = [sys.executable, "-m", "ebpf_agent", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, **options)


def deny_file(*paths, **more):
    access = {"access": more.pop("access")} if "access" in more else {}
    return {"file": {"path": paths, **access}, "action": "deny", **more}


def _plain(value):
    return str(value) if isinstance(value, Path) else value
