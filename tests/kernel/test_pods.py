"""Pod selectors, with hand-made containers and a scripted API server."""

import ctypes
import json
import os
import queue
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import uuid
from contextlib import ExitStack, suppress
from errno import EACCES
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from ebpf_agent.errors import Error
from ebpf_agent.kubernetes import CREDENTIALS
from tests.kernel.harness import Process, deny_file, make, read, until
from tests.kernel.test_selectors import agent_with, enter

CLONE_NEWNS, MS_BIND = 0x20000, 0x1000
libc = ctypes.CDLL(None)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        if "watch=true" not in self.path:
            self.server.changes = queue.Queue()
            listed = {"metadata": {"resourceVersion": "1"}, "items": [*self.server.pods.values()]}
            self.wfile.write(json.dumps(listed).encode())
            return
        changes = self.server.changes
        with suppress(OSError):
            while True:
                self.wfile.write(
                    json.dumps({"type": "MODIFIED", "object": changes.get()}).encode() + b"\n"
                )

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(201)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server(running_daemon):
    """The daemon is in this server's cluster."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    make(CREDENTIALS / "token")
    authority.cert_pem.write_to_path(CREDENTIALS / "ca.crt")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.pods, server.changes, server.block_on_close = {}, None, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            patch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
            running_daemon.stop()
            running_daemon.start()
            until(lambda: server.changes)
            yield server
        running_daemon.stop()
        server.shutdown()
    shutil.rmtree(CREDENTIALS)
    running_daemon.start()


class Pod:
    """One with a single container, `main`, whose root holds busybox and two files."""

    def __init__(self, server, root, stack, namespace="agents"):
        self.server, self.root, self.stack, self.namespace = server, root, stack, namespace
        self.uid, self.id = str(uuid.uuid4()), secrets.token_hex(32)
        slices = f"kubepods.slice/kubepods-pod{self.uid.replace('-', '_')}.slice"
        self.cgroup = f"{slices}/cri-containerd-{self.id}.scope"
        self.log = make(root.parent / f"pods/{self.uid}/containers/main/0a1b2c3d")

    def announce(self, **labels):
        self.server.pods[self.uid] = pod = {
            "metadata": {
                "uid": self.uid,
                "name": "job",
                "namespace": self.namespace,
                "labels": labels,
            },
            "spec": {"nodeName": "guest", "containers": [{"name": "main", "image": "bot:1"}]},
        }
        self.server.changes.put(pod)
        return self

    def set_up(self, below=""):
        """As a runtime does."""
        enter(self.cgroup + below)
        assert not libc.unshare(CLONE_NEWNS)
        assert not libc.mount(bytes(self.log), bytes(self.root / "log"), None, MS_BIND, None)
        os.chroot(self.root)
        os.chdir("/")

    def start(self, *argv, below=""):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        process = subprocess.Popen(
            argv, executable="/busybox", preexec_fn=lambda: self.set_up(below), **pipes
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def reads(self, file, **options):
        return self.start("cat", file, **options).wait() == 0


def shell_reads(shell, file):
    shell.stdin.write(f"true <{file}; echo $?\n".encode())
    return shell.stdout.readline() == b"0\n"


@pytest.fixture
def root(tmp):
    for name in "key", "plan", "log":
        make(tmp / "root" / name)
    shutil.copy("/run/guest/busybox", tmp / "root/busybox")
    return tmp / "root"


def policy(root, **more):
    profiles = {name: {"rules": [deny_file(str(root / name), id=name)]} for name in ("key", "plan")}
    agents = [
        {"id": "chosen", "profile": "plan", "match": {"pod_labels": {"tier": "strict"}}},
        {"id": "bot", "profile": "key", "match": {"namespace": "agents"}},
    ]
    return json.dumps({"version": 1, "profiles": profiles, "agents": agents, **more})


@pytest.fixture
def pod(server, daemon, root):
    daemon.load(policy(root))
    with ExitStack() as stack:
        yield lambda **options: Pod(server, root, stack, **options)
    daemon.end_agents()
    daemon.load("version: 1\n")


def test_outside_a_cluster_pod_selectors_are_refused(daemon, root):
    with pytest.raises(Error, match="'chosen' matches pods, but this daemon is not in a cluster"):
        daemon.load(policy(root))
    daemon.load("version: 1\n")


def test_a_plain_container_gets_its_id(daemon):
    id = secrets.token_hex(32)
    with Process(lambda: enter(f"system.slice/docker-{id}.scope")) as process:
        process.step()
        agent = daemon.call("register", pid=process.pid, id="boxed")
    assert (agent.container_id, agent.pod) == (id, None)
    assert daemon.events(op="start", agent="boxed", container_id=id)


def test_every_layer_is_there_at_the_first_instruction(daemon, pod):
    for file in "/key", "/plan":
        assert not pod().announce(tier="strict").reads(file)
    assert pod().announce().reads("/plan")
    assert pod(namespace="shop").announce().reads("/key")
    denied = daemon.events(verdict="deny", namespace="agents", pod="job", image="bot:1")
    assert [(each["agent"], each["rule"]) for each in denied] == [("bot", "key"), ("bot", "plan")]
    assert not daemon.events(op="gap")


def test_a_container_waits_for_news_of_its_pod(daemon, pod):
    late = pod()
    threading.Timer(0.5, late.announce).start()
    assert not late.reads("/key")
    assert not daemon.events(op="gap")


def test_past_the_wait_it_runs_is_adopted_and_the_gap_is_recorded(daemon, pod):
    late = pod()
    shell = late.start("sh")
    assert shell_reads(shell, "/key")
    until(lambda: daemon.events(op="gap", container_id=late.id))
    late.announce()
    until(lambda: daemon.events(op="gap", agent="bot", container="main"))
    assert not shell_reads(shell, "/key")


def test_a_label_adds_a_layer_and_its_removal_takes_none_away(daemon, pod):
    job = pod().announce()
    shell = job.start("sh")
    assert shell_reads(shell, "/plan")
    job.announce(tier="strict")
    until(lambda: not shell_reads(shell, "/plan"))
    job.announce()
    assert [job.reads("/plan", below="/nested"), job.reads("/key")] == [False, False]
    assert {each["instance"] for each in daemon.events(verdict="deny")} == {
        agent_with(daemon, shell.pid).instance
    }


def test_a_runtime_that_has_changed_its_root_is_still_spared(daemon, pod):
    job = pod().announce()
    shell = job.start("sh")
    with Process(job.set_up, lambda: read("/key")) as runtime:
        runtime.step()
        job.announce(tier="strict")
        until(lambda: not shell_reads(shell, "/plan"))
        assert runtime.step() == 0


def test_while_the_daemon_is_dead_entries_join_and_new_containers_are_a_gap(daemon, pod):
    known, new, brief = (pod().announce() for _ in range(3))
    assert agent_with(daemon, known.start("sh").pid)
    daemon.stop(signal.SIGKILL)
    shell = new.start("sh")
    assert [known.reads("/key"), shell_reads(shell, "/key"), brief.reads("/key")] == [
        False,
        True,
        True,
    ]
    daemon.start()
    until(lambda: daemon.events(op="gap", container_id=new.id))
    assert not shell_reads(shell, "/key")
    assert [each["count"] for each in daemon.events(op="gap", agent="")] == [1]


def test_a_discovered_agent_gets_its_pod_even_afterwards(daemon, pod, root):
    job = pod(namespace="shop")
    signatures = make(root.parent / "signatures.yaml", "agents: {acme: {programs: '**/busybox'}}")
    with socket.create_server(("127.0.0.1", 0)) as model:
        endpoint = f"127.0.0.1:{model.getsockname()[1]}"
        ungoverned = {"signatures": str(signatures), "llm_endpoints": endpoint}
        daemon.load(json.dumps({"version": 1, "ungoverned": ungoverned}))
        process = job.start("wget", "-qO-", f"http://{endpoint}/")
        found = until(lambda: agent_with(daemon, process.pid))
        assert (found.id, found.container_id, found.pod) == ("acme", job.id, None)
        job.announce()
        until(lambda: daemon.events(op="discovery", namespace="shop", container="main"))
        found = agent_with(daemon, process.pid)
        assert (found.node, found.pod, found.image) == ("guest", "job", "bot:1")
        daemon.stop()
        daemon.start()
        assert agent_with(daemon, process.pid).instance == found.instance


def test_a_quarantine_awaits_the_next_container(daemon, pod):
    daemon.call("quarantine", "bot")
    try:
        with pytest.raises(OSError, match=os.strerror(EACCES)):
            pod().announce().start("true")
    finally:
        daemon.call("release", "bot")
