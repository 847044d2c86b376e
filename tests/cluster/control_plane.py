"""A real etcd and API server on loopback."""

import base64
import json
import secrets
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import suppress

import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tools.programs.kubernetes import BIN
from tools.steps import ROOT

CHART = ROOT / "deploy/chart"
NODE = "guest"


def until(condition, patience=60):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.5)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class ControlPlane:
    def __init__(self, directory, port=None):
        self.directory, self.port = directory, port or free_port()
        self.url, self.ca = f"https://127.0.0.1:{self.port}", directory / "ca.crt"
        self.processes = {}
        self._etcd = f"http://127.0.0.1:{free_port()}"
        self._token = secrets.token_hex()
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            directory / "server.pem"
        )
        (directory / "accounts.key").write_bytes(
            ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        (directory / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        self._trust = ssl.create_default_context(cafile=self.ca)
        self.kubeconfig = directory / "kubeconfig"
        ca = base64.b64encode(self.ca.read_bytes()).decode()
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "clusters": [
                {"name": "test", "cluster": {"server": self.url, "certificate-authority-data": ca}}
            ],
            "users": [{"name": "admin", "user": {"token": self._token}}],
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.processes)):
            self.stop(name)

    def spawn(self, program, *arguments, **options):
        with (self.directory / f"{program.name}.log").open("a") as log:
            self.processes[program.name] = subprocess.Popen(
                [program, *arguments], stdout=log, stderr=log, stdin=subprocess.DEVNULL, **options
            )

    def stop(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def start(self):
        peer = f"http://127.0.0.1:{free_port()}"
        self.spawn(
            BIN / "etcd",
            f"--data-dir={self.directory}/etcd",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self.start_server()

    def start_server(self):
        self.spawn(
            BIN / "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            # So pods find the server at 127.0.0.1, with no proxy to route a Service.
            "--service-cluster-ip-range=127.0.0.0/24",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self.directory}/server.pem",
            f"--tls-private-key-file={self.directory}/server.pem",
            f"--token-auth-file={self.directory}/tokens",
            "--service-account-issuer=https://example.com",
            f"--service-account-key-file={self.directory}/accounts.key",
            f"--service-account-signing-key-file={self.directory}/accounts.key",
            "--authorization-mode=RBAC",
            "--disable-admission-plugins=TaintNodesByCondition",
            "--enable-priority-and-fairness=false",
            "--kubelet-preferred-address-types=InternalIP",
        )

    def wait(self):
        until(self._is_ready, 180)

    def _is_ready(self):
        for name, process in self.processes.items():
            assert process.poll() is None, f"{name} exited:\n{self.log(name)}"
        with suppress(OSError):
            return self.call("GET", "/readyz") and self.get("/api/v1/namespaces/kube-system")

    def log(self, name, lines=10):
        text = (self.directory / f"{name}.log").read_text(errors="replace")
        return "\n".join(line[:400] for line in text.splitlines()[-lines:])

    def call(self, method, path, body=None, token=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token or self._token}", "Content-Type": kind}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._trust)
        )
        try:
            with opener.open(request, timeout=60) as answer:
                return answer.read()
        except urllib.error.HTTPError as error:
            error.add_note(error.read().decode())
            raise

    def get(self, path):
        return json.loads(self.call("GET", path))

    def create(self, path, body):
        return json.loads(self.call("POST", path, body))

    def namespace(self, name, *accounts):
        self.create("/api/v1/namespaces", {"metadata": {"name": name}})
        for account in "default", *accounts:
            self.create(
                f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": account}}
            )

    def tool(self, name, *arguments, check=True):
        """Runs kubectl or helm."""
        done = subprocess.run(
            [BIN / name, *map(str, arguments)],
            env={"KUBECONFIG": self.kubeconfig, "HOME": self.directory},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert not (check and done.returncode), done.stderr
        return done
