import os
from types import SimpleNamespace

import pytest

from ebpf_agent import abi
from ebpf_agent.errors import Error
from ebpf_agent.kernel import host
from ebpf_agent.kernel.resolution import parse_hosts, parse_resolvers


@pytest.mark.parametrize(
    ("sensor", "release", "build", "mode", "safe"),
    [
        ("fmod_ret", "6.12.1", "PREEMPT_DYNAMIC", 1, True),
        ("fmod_ret", "6.12.1", "PREEMPT_DYNAMIC", 2, False),
        ("fmod_ret", "6.12.1", "SMP PREEMPT_RT", -1, False),
        ("fmod_ret", "6.12.1", "SMP", -1, True),
        ("lsm", "6.12.1", "PREEMPT_DYNAMIC", 2, True),
        ("lsm", "6.1.0-61", "PREEMPT_DYNAMIC", 2, False),
    ],
)
def test_preemption_that_could_fail_open_is_refused(
    monkeypatch, sensor, release, build, mode, safe
):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release=release, version=build))
    if safe:
        assert "hooks" in host.check_preemption(sensor, abi.Host(preempt_mode=mode))
    else:
        with pytest.raises(Error, match=r"preempt=voluntary"):
            host.check_preemption(sensor, abi.Host(preempt_mode=mode))


def names(entries, count):
    return [bytes(entry).rstrip(b"\0").decode() for entry in entries[:count]]


def test_resolv_conf():
    servers = [f"nameserver {text}" for text in ("192.0.2.1", "nonsense", "fe80::1%eth0")]
    found = parse_resolvers("\r\n".join(["# x y", *servers, "search A.example. b"]))
    assert [bytes(each).hex() for each in found.addresses[: found.count]] == [
        "00000000000000000000ffffc0000201",
        "fe800000000000000000000000000001",
    ]
    assert names(found.suffixes, found.suffix_count) == ["a.example", "b"]
    assert bytes(parse_resolvers("").addresses[0])[-4:] == bytes([127, 0, 0, 1])


def test_hosts_file():
    [found] = parse_hosts("192.0.2.1 A b # c\n0.0.0.0 blocked\n192.0.2.1 d a\nnonsense e").values()
    assert names(found.names, found.count) == ["d", "b", "a"]
