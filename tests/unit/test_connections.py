"""Finding and ending a process's connections, with this process as the owner."""

import os
import socket
from pathlib import Path

import pytest

from ebpf_agent.agents.connections import hang_up, open_sockets
from ebpf_agent.agents.processes import default_workspace


def test_hanging_up_resets_the_connection_and_keeps_the_blocking_mode():
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        with client, server.accept()[0] as peer:
            for sock in open_sockets(os.getpid()):
                if os.path.sameopenfile(sock.fileno(), client.fileno()):
                    assert sock.type == socket.SOCK_STREAM
                    hang_up(sock)
            assert os.get_blocking(client.fileno())
            with pytest.raises(ConnectionError):
                client.send(b"more")
            with pytest.raises(ConnectionResetError):
                peer.recv(1)


def test_a_process_that_has_gone_has_no_sockets():
    assert list(open_sockets(2**31 - 1)) == []


def test_a_path_too_long_to_be_told_hides_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(20):
        Path("d" * 250).mkdir()
        os.chdir("d" * 250)
    with Path("file").open("w"), socket.socket() as ours:
        assert any(
            os.path.sameopenfile(s.fileno(), ours.fileno()) for s in open_sockets(os.getpid())
        )
    assert default_workspace(os.getpid()) is None
