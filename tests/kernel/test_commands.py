"""The commands, as a user runs them. Each costs an interpreter's start, so these are few."""

import json
import os
import signal
from errno import EACCES
from pathlib import Path

import pytest

from ebpf_agent.errors import InputError
from ebpf_agent.kernel import doctor, host
from tests.kernel.harness import ALICE, cli, deny_file, forked, make, read, until


def test_run_governs_a_users_command_and_passes_on_its_status(daemon, tmp):
    key = make(tmp / "key")
    daemon.rules(deny_file(key), {"exec": {"program": "**/env"}, "action": "deny"})
    run = ["run", "--id", "job", "--profile", "test", "--"]
    done = cli(*run, "sh", "-c", f"cat {key}; kill -TERM $$", user=ALICE)
    assert (done.returncode, "Permission denied" in done.stderr) == (128 + signal.SIGTERM, True)
    assert cli(*run, "env").returncode == 126
    listed = cli("events", "--json", "--agent", "job@alice", "--verdict", "deny").stdout
    assert [json.loads(line)["target"] for line in listed.splitlines()] == [str(key)]


def test_a_bad_file_keeps_the_old_policy_and_says_why(daemon, tmp):
    key = make(tmp / "key")
    digest = daemon.rules(deny_file(key)).policy
    with daemon.agent(lambda: read(key)) as agent:
        with pytest.raises(InputError, match="running agents use the profile 'test'"):
            daemon.profiles(other={})
        with pytest.raises(InputError, match=r"policy.yaml:2: .*'profiles'"):
            daemon.load("version: 1\nprofils: {}\n")
        assert agent.step() == EACCES
    status = daemon.call("status")
    assert status.policy == digest and "profils" in status.policy_error
    assert not daemon.rules().policy_error


def test_a_changed_file_and_sighup_both_reload(daemon, tmp):
    (tmp / "keys").mkdir()
    file = make(tmp / "elsewhere/file")
    digest = daemon.rules().policy
    rule = f"{{id: r, file: {{path: '{tmp}/keys/link/**'}}, action: deny}}"
    daemon.policy_file.write_text(f"version: 1\nprofiles: {{test: {{rules: [{rule}]}}}}\n")
    until(lambda: daemon.call("status").policy != digest)
    (tmp / "keys/link").symlink_to(file.parent)
    assert daemon.run(lambda: read(file)) == 0
    daemon.process.send_signal(signal.SIGHUP)
    until(lambda: daemon.run(lambda: read(file)) == EACCES)


def test_doctor_proves_the_sensor_beside_a_running_daemon(daemon):
    done = cli("doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"sensor: {os.environ['EXPECTED_SENSOR']}" in done.stdout
    assert "canary: denied" in done.stdout


def test_what_is_missing_is_named_with_its_remedy(daemon):
    [privileges, *_] = forked(lambda: list(doctor.examine()), uid=ALICE)
    assert not privileges.ok and "sudo" in privileges.detail
    if "bpf" not in Path("/sys/kernel/security/lsm").read_text():
        with pytest.raises(Exception, match=r"attaches but never runs.*add bpf to the lsm= list"):
            host.survey("lsm")
