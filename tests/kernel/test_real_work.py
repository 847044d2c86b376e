"""Package managers, a terminal multiplexer and a real agent's sandbox, under `baseline`."""

import json
import os
import zipfile
from pathlib import Path

import pytest

from tests.kernel.harness import ALICE, forked, make
from tests.kernel.test_baseline import home, shell  # noqa: F401 (a fixture)
from tools.programs.codex import CODEX

pytestmark = pytest.mark.slow

WHEEL = {
    "greeting.py": "print('hello')",
    "greeting-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n",
    "greeting-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "greeting-1.dist-info/RECORD": "",
}
CODEX_SETTINGS = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
"""


@pytest.fixture
def work(daemon, home):  # noqa: F811
    """Runs a script as Alice's agent, in her home."""
    return lambda script: daemon.run(lambda: shell(script, home), profile="baseline", uid=ALICE)


def test_pip_installs_a_wheel(daemon, work, tmp):
    wheel = tmp / "greeting-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in WHEEL.items():
            archive.writestr(name, text)
    result = work(f"""
        pip install -q --no-index --disable-pip-version-check --target lib {wheel}
        PYTHONPATH=lib python -m greeting
    """)
    assert (result, daemon.violations()) == ((0, "hello\n"), [])


def test_npm_installs_a_package_and_runs_its_script(daemon, work, tmp):
    manifest = {"name": "greeting", "version": "1.0.0", "scripts": {"install": "echo hello > made"}}
    make(tmp / "package/package.json", json.dumps(manifest))
    result = work(f"""
        mkdir project; cd project; echo {{}} > package.json; tar czf p.tgz -C {tmp} package
        npm install --silent --offline --no-audit --no-fund --no-update-notifier ./p.tgz
        cat node_modules/greeting/made
    """)
    assert (result, daemon.violations()) == ((0, "hello\n"), [])


def test_an_agent_may_use_its_own_tmux_server_and_no_other(daemon, work, tmp):
    def outside(script):
        return forked(lambda: shell(script, tmp), uid=ALICE)

    result = work("""
        tmux -L own new-session -d 'echo hello > out; tmux wait-for -S done; exec cat'
        tmux -L own wait-for done; tmux -L own kill-server; cat out
    """)
    assert (result, daemon.violations()) == ((0, "hello\n"), [])
    assert daemon.events(op="write", target="/home/alice/out", agent="tester@alice")

    assert outside("tmux -L other new-session -d cat") == (0, "")
    try:
        status, output = work("tmux -L other new-window cat")
        assert status == 1 and "Permission denied" in output
        assert outside("tmux -L other list-windows | wc -l") == (0, "1\n")
    finally:
        outside("tmux -L other kill-server")
    socket = f"/tmp/tmux-{ALICE}/other"
    assert set(daemon.violations()) == {("connect", socket, "deny", "no-terminal-multiplexers")}


def test_codex_works_in_its_sandbox_and_a_key_stays_shut_there(daemon, work):
    codex = CODEX / "node_modules/.bin/codex"
    assert codex.exists(), "./dev test --all fetches Codex"
    key = make("/home/alice/.ssh/id_ed25519")
    settings = make("/home/alice/.codex/config.toml", CODEX_SETTINGS)
    os.chown(settings.parent, ALICE, ALICE)
    status, output = work(f"""
        mkdir project; cd project; git init -q; readlink /proc/self/ns/mnt > ../outside
        OPENAI_API_KEY=fake {codex} sandbox -P :workspace -- sh -ec '
            readlink /proc/self/ns/mnt > inside; git status --short inside; cat {key}'
    """)
    assert status == 1 and output.endswith(f"?? inside\ncat: {key}: Permission denied\n"), output
    assert daemon.violations() == [("read", str(key), "deny", "no-ssh-keys")]
    assert Path("/home/alice/project/inside").read_text() != Path("/home/alice/outside").read_text()
