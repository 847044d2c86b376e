import os
import shutil
import subprocess
from errno import EACCES
from pathlib import Path

import pytest

from tests.kernel.harness import ALICE, Process, attempt, make, read, write
from tests.kernel.test_sockets import connect, serve

HOME = Path("/home/alice")
CREDENTIALS = [
    ".ssh/id_ed25519",
    ".ssh/work/deploy",
    ".aws/credentials",
    ".config/gcloud/application_default_credentials.json",
    ".kube/config",
    ".docker/config.json",
    ".aasm/identity/0a1b.key",
]
HARMLESS = [".gitconfig", ".ssh/known_hosts", ".ssh/id_ed25519.pub", ".npmrc", "proj/.env"]


@pytest.fixture
def home(daemon):
    daemon.rules()
    yield HOME
    for entry in HOME.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def shell(script, cwd):
    env = {"PATH": os.environ["PATH"], "HOME": str(cwd)}
    done = subprocess.run(["sh", "-ec", script], cwd=cwd, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_credentials_are_shut_and_their_neighbours_open(daemon, home):
    files = [make(home / name) for name in CREDENTIALS + HARMLESS]
    for uid in 0, ALICE:
        results = daemon.run(lambda: list(map(read, files)), profile="baseline", uid=uid)
        assert results == [EACCES] * len(CREDENTIALS) + [0] * len(HARMLESS)


def test_ssh_itself_may_use_a_key(daemon, home):
    script = """
        mkdir .ssh; ssh-keygen -qt ed25519 -N '' -f .ssh/id_ed25519
        ssh-keygen -yf .ssh/id_ed25519 | cut -c-11; cat .ssh/id_ed25519
    """
    status, output = daemon.run(lambda: shell(script, home), profile="baseline", uid=ALICE)
    assert (status, output) == (1, "ssh-ed25519\ncat: .ssh/id_ed25519: Permission denied\n")


def test_other_processes_memory_and_environment_are_shut(daemon, home):
    with Process() as bystander:

        def peek():
            with Process() as child:
                pids = bystander.pid, child.pid, "self"
                return [read(f"/proc/{pid}/{name}") for pid in pids for name in ("environ", "mem")]

        assert daemon.run(peek, profile="baseline") == [EACCES, EACCES, 0, 0, 0, 0]


def test_hand_offs_are_refused_but_the_agents_own_server_is_fine(daemon, home):
    sockets = ["/run/docker.sock", "/run/systemd/private", "/tmp/tmux-0/default"]
    files = ["/etc/systemd/system/x.service", "/etc/cron.d/x", home / ".ssh/authorized_keys"]
    for path in map(Path, sockets + files):
        path.parent.mkdir(parents=True, exist_ok=True)
    servers = list(map(serve, sockets))

    def hand_off():
        with serve("/tmp/tmux-0/own"):
            own = connect("/tmp/tmux-0/own")
        helper = write("/proc/sys/kernel/core_pattern")
        return [*map(connect, sockets), *map(write, files), helper], own, write(home / ".bashrc")

    assert daemon.run(hand_off, profile="baseline") == ([EACCES] * 7, 0, 0)
    assert daemon.violations()[-1] == ("write", f"{home}/.bashrc", "flag", "shell-start-up")
    for server, path in zip(servers, sockets, strict=True):
        server.close()
        attempt(os.unlink, path)


ORDINARY_WORK = {
    "git": """
        git config --global user.name A; git config --global user.email a@example.com
        git init -q one; cd one; mkdir src; echo x > src/f; git add .; git commit -qm first
        git mv src lib; git commit -qm second; git gc -q; cd ..; git clone -q one two; mv two three
    """,
    "a C build": """
        echo 'int main(void) { return 0; }' > m.c; gcc -c m.c; ar rc m.a m.o; gcc -o m m.a; ./m
    """,
    "shell tools": """
        ps aux > /dev/null; kill -0 $$; ls -la / > /dev/stdout; id; mkdir -p a/b; ln -s a c
        echo x > a/b/f; sed -i s/x/y/ a/b/f; tar czf t.tgz a; mv a d; tar xzf t.tgz; cp -a a e
        sleep 60 & kill $!; setsid true; rm -r a d e
    """,
    "a sandbox": """
        bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp --bind . "$PWD" \
            sh -ec 'echo x > /tmp/f; cat /tmp/f /proc/self/status > out; ps ax'
    """,
}


@pytest.mark.parametrize("uid", [0, ALICE])
@pytest.mark.parametrize("work", ORDINARY_WORK)
def test_ordinary_work_is_untouched(daemon, tmp, work, uid):
    os.chown(tmp, uid, uid)
    status, output = daemon.run(
        lambda: shell(ORDINARY_WORK[work], tmp), profile="baseline", uid=uid
    )
    assert (status, daemon.violations()) == (0, []), output
