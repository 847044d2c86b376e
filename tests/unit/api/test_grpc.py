"""Who may do what over the gRPC API, and how its streams behave."""

import asyncio
import json
import os
import socket
import stat
import time
from dataclasses import replace
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from ebpf_agent import paths
from ebpf_agent.api import feed, listener, peers, relay
from ebpf_agent.api.client import Client, connect
from ebpf_agent.api.dial import UnavailableError, dial
from ebpf_agent.errors import Error, ForbiddenError, InputError, NotFoundError
from ebpf_agent.proto import api_pb2, api_pb2_grpc

CALLS = {
    "GetStatus": Client.status,
    "ListAgents": Client.agents,
    "Register": lambda client: client.register(pid=1, id="a"),
    "Kill": lambda client: client.kill("a"),
    "Freeze": lambda client: client.freeze("a"),
    "Thaw": lambda client: client.thaw("a"),
    "Quarantine": lambda client: client.quarantine("a"),
    "Release": lambda client: client.release("a"),
    "ReloadPolicy": Client.reload,
    "ListEvents": lambda client: list(client.events()),
}


def targets(batches):
    return [json.loads(line)["target"] for lines in batches for line in lines]


def pidfds():
    return sum("pidfd" in os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir())


@pytest.fixture
def channel(daemon):
    with grpc.insecure_channel(f"unix:{paths.API_SOCKET}") as stock:
        yield stock


def test_values_survive_the_trip(daemon):
    daemon.state = replace(daemon.state, policy_file="/etc/\udcff.yaml")
    lead = daemon.add("lead", workspace="/w/\udcfe\n", team="t", evidence=["/bin/\udc80"])
    helper = daemon.add("lead/helper", under=lead)
    with connect() as client:
        assert client.status() == daemon.state
        assert client.agents() == [lead, helper]


def test_health_follows_enforcement(daemon, channel):
    health = HealthStub(channel)
    assert health.Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
    watch = health.Watch(HealthCheckRequest(service="ebpf_agent.v1.Daemon"))
    assert next(watch).status == HealthCheckResponse.SERVING
    daemon.state = replace(daemon.state, enforcing=False)
    assert next(watch).status == HealthCheckResponse.NOT_SERVING
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        health.Check(HealthCheckRequest(service="other"))


@pytest.mark.parametrize("method", api_pb2.DESCRIPTOR.services_by_name["Daemon"].methods_by_name)
def test_an_agent_is_refused_even_on_an_older_connection(daemon, method):
    with pytest.raises(ForbiddenError, match="inside an agent"), connect() as client:
        client.status()
        daemon.agent_pids.add(os.getpid())
        CALLS[method](client)


def test_an_agent_is_refused_health(daemon, channel):
    daemon.agent_pids.add(os.getpid())
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        HealthStub(channel).Check(HealthCheckRequest())
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        next(HealthStub(channel).Watch(HealthCheckRequest()))


def test_a_connection_ends_with_the_process_that_made_it(daemon, monkeypatch):
    with pytest.raises(ForbiddenError, match="has exited"), connect() as client:
        client.status()
        monkeypatch.setattr(peers, "has_exited", lambda caller: True)
        client.status()


def test_the_inner_socket_serves_nobody_directly(daemon, run_dir):
    assert stat.S_IMODE((run_dir / "inner").stat().st_mode) == 0o700
    known = relay.Relay(run_dir / "inner/api")
    with grpc.insecure_channel(known.address) as inner, pytest.raises(grpc.RpcError) as refusal:
        Client(inner, 60).status()
    assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_a_user_gets_only_their_own(daemon):
    daemon.uid = 1000
    daemon.add("theirs", owner=1001)
    daemon.happen(target="/theirs", owner=1001)
    daemon.happen(target="/nobodys", owner=None)
    daemon.happen(target="/mine", owner=1000)
    with connect() as client:
        assert client.status().enforcing
        mine = client.register(pid=42, id="mine")
        assert client.agents() == [mine]
        assert targets(client.events()) == ["/mine"]
        assert client.kill("mine").instances == [mine.instance]
    with pytest.raises(NotFoundError), connect() as client:
        client.kill("theirs")
    with pytest.raises(ForbiddenError, match="only root"), connect() as client:
        client.reload()


@pytest.mark.parametrize("kind", [Error, InputError, NotFoundError, ForbiddenError])
def test_errors_keep_their_kind_and_text(daemon, kind):
    daemon.failure = kind("line 1\né \udcff")
    with pytest.raises(Error) as raised, connect() as client:
        client.reload()
    assert (type(raised.value), str(raised.value)) == (kind, "line 1\né \\udcff")


def test_a_long_error_is_cut_to_fit(daemon):
    daemon.failure = InputError("é" * 50_000)
    with pytest.raises(InputError, match=r"^é+\.\.\.$"), connect() as client:
        client.reload()


def test_a_bug_is_logged_and_not_told(daemon, caplog):
    daemon.failure = KeyError("private")
    with pytest.raises(Error, match=r"^the daemon failed"), connect() as client:
        client.reload()
    assert "private" in caplog.text


@pytest.mark.parametrize("bad", [{"pid": 0}, {"pid": -1}, {"workspace": "w"}, {"team": "\x1b"}])
def test_register_checks_its_input(daemon, bad):
    with pytest.raises(InputError), connect() as client:
        client.register(**{"pid": 1, "id": "a"} | bad)


def test_events_come_in_order_and_fit_a_stock_client(daemon, channel):
    wanted = [f"/{number:04000}" for number in range(feed.PAGE + 5)]
    for target in wanted:
        daemon.happen(target=target)
    stream = api_pb2_grpc.DaemonStub(channel).ListEvents(api_pb2.ListEventsRequest(after=2))
    assert targets(batch.lines for batch in stream) == wanted[2:]


def test_follow_hears_of_an_append_during_its_read(daemon, monkeypatch):
    query = daemon.store.query

    async def append():
        daemon.happen(target="/late")
        daemon.flush()

    def query_then_append(*arguments):
        monkeypatch.setattr(daemon.store, "query", query)
        page = query(*arguments)
        asyncio.run_coroutine_threadsafe(append(), daemon.loop).result()
        return page

    monkeypatch.setattr(daemon.store, "query", query_then_append)
    with connect() as client:
        assert targets([next(client.events(follow=True))]) == ["/late"]


def test_follow_ends_at_until(daemon):
    daemon.happen(target="/a")
    with connect() as client:
        assert targets(client.events(follow=True, until=time.time_ns() + 200_000_000)) == ["/a"]


def test_follow_ends_when_the_caller_becomes_an_agent(daemon):
    daemon.happen()
    with pytest.raises(ForbiddenError), connect() as client:
        stream = client.events(follow=True)
        next(stream)
        daemon.agent_pids.add(os.getpid())
        daemon.happen()
        daemon.loop.call_soon_threadsafe(daemon.flush)
        next(stream)


@pytest.mark.parametrize("backlog", [1, 10_000])
def test_a_follower_that_leaves_costs_nothing(daemon, eventually, backlog):
    for _ in range(backlog):
        daemon.happen(target="/" * 4000)
    before = pidfds()
    with connect() as client:
        next(client.events(follow=True))
    eventually(lambda: pidfds() <= before)


def test_one_user_cannot_take_all_connections(daemon, monkeypatch):
    monkeypatch.setattr(listener, "CONNECTIONS_PER_USER", 2)
    daemon.uid = 1000
    with dial(paths.API_SOCKET, 60), dial(paths.API_SOCKET, 60):
        with dial(paths.API_SOCKET, 60) as third:
            assert third.recv(1) == b""
        daemon.uid = 0
        with connect() as client:
            assert client.status().enforcing


def test_stale_sockets_are_replaced_and_ours_removed(run_dir, request):
    for path in paths.API_SOCKET, paths.ENROL_SOCKET:
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(str(path))
    daemon = request.getfixturevalue("daemon")
    assert [stat.S_IMODE(path.stat().st_mode) for path in run_dir.glob("*.sock")] == [0o666] * 2
    daemon.happen()
    with pytest.raises(UnavailableError), connect() as client:
        stream = client.events(follow=True)
        next(stream)
        daemon.shut_down()
        next(stream)
    assert not list(run_dir.iterdir())


def test_a_live_socket_is_left_alone(daemon):
    async def listen_again():
        async with listener.listen(paths.API_SOCKET, None):
            pass

    with pytest.raises(Error, match="another daemon"):
        asyncio.run(listen_again())
    with connect() as client:
        assert client.status().enforcing
