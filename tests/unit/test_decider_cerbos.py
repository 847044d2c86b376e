"""The `authzen` kind against the real Cerbos."""

import asyncio
import json
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest
import trustme

from ebpf_agent.deciders.authzen import AuthzenClient
from tests.fake_deciders import asking, in_loop, unused_address
from tools.programs.cerbos import CERBOS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cerbos(tmp_path_factory):
    """Serves the documented policy over TLS, and yields the settings that reach it."""
    home, address, authority = tmp_path_factory.mktemp("cerbos"), unused_address(), trustme.CA()
    page = (Path(__file__).parents[2] / "docs/deciders.md").read_text()
    [policy] = re.findall(r"```yaml\n(apiVersion: api.cerbos.*?)```", page, re.DOTALL)
    (home / "policies").mkdir()
    (home / "policies/program.yaml").write_text(policy)
    leaf = authority.issue_cert("127.0.0.1")
    leaf.cert_chain_pems[0].write_to_path(home / "cert")
    leaf.private_key_pem.write_to_path(home / "key")
    authority.cert_pem.write_to_path(home / "ca")
    settings = {
        "server": {
            "httpListenAddr": address,
            "grpcListenAddr": unused_address(),
            "tls": {"cert": str(home / "cert"), "key": str(home / "key")},
        },
        "storage": {"driver": "disk", "disk": {"directory": str(home / "policies")}},
        "telemetry": {"disabled": True},
    }
    (home / "settings.yaml").write_text(json.dumps(settings))
    command = [CERBOS, "server", "--config", home / "settings.yaml", "--log-level", "warn"]
    with subprocess.Popen(command, env={"CERBOS_NO_TELEMETRY": "1", "HOME": home}) as server:
        try:
            while not is_listening(address):
                assert server.poll() is None, "Cerbos exited"
                time.sleep(0.05)
            yield {"address": f"https://{address}", "tls": {"ca_file": home / "ca"}}
        finally:
            server.kill()


def is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@in_loop
async def test_single_questions(cerbos):
    async with asking("authzen", **cerbos) as ask:
        assert (await ask("pip", args=["pip", "list"])).allowed
        assert not (await ask("pip", args=["pip", "install"])).allowed
        assert not (await ask("pip", marks=["customer-data"])).allowed
        assert not (await ask("file", op="read")).allowed


@pytest.mark.parametrize(("agents", "programs", "batched"), [(1, 200, 150), (7, 1, 100), (1, 1, 0)])
@in_loop
async def test_batches(cerbos, agents, programs, batched, monkeypatch):
    answered, ask_batch = [], AuthzenClient.ask_batch

    async def watched(self, questions):
        answered.extend(answers := await ask_batch(self, questions))
        return answers

    monkeypatch.setattr(AuthzenClient, "ask_batch", watched)
    questions = [
        {
            "agent": f"a{n % agents}",
            "target": f"/bin/pip{n % programs}",
            "args": ["pip", "list" if n % 3 else "install", str(n)],
            "marks": [] if n % 5 else ["customer-data"],
        }
        for n in range(200)
    ]
    async with asking("authzen", **cerbos) as ask:
        answers = await asyncio.gather(*(ask(**each) for each in questions))
    assert [answer.allowed for answer in answers] == [bool(n % 3 and n % 5) for n in range(200)]
    assert len(answered) >= batched
