import pytest


@pytest.fixture
def baseline(rules):
    return rules(extends="baseline")


@pytest.mark.parametrize(
    ("op", "target", "rule"),
    [
        ("read", "/home/a/.ssh/id_ed25519", "no-ssh-keys"),
        ("write", "/root/.ssh/keys/deploy", "no-ssh-keys"),
        ("read", "/etc/ssh/ssh_host_rsa_key", "no-ssh-keys"),
        ("read", "/home/a/.aws/credentials", "no-cloud-credentials"),
        ("read", "/home/a/.config/gcloud/credentials.db", "no-cloud-credentials"),
        ("read", "/home/a/.kube/config", "no-cluster-credentials"),
        ("read", "/run/secrets/kubernetes.io/serviceaccount/..1/token", "no-cluster-credentials"),
        ("read", "/home/a/.docker/config.json", "no-registry-credentials"),
        ("read", "/etc/shadow", "no-password-hashes"),
        ("read", "/home/a/.aasm/identity/0f.key", "no-assembly-keys"),
        ("read", "/home/a/.config/atbash/guard-client-key", "no-atbash-keys"),
        ("connect", "/run/docker.sock", "no-container-runtimes"),
        ("connect", "/run/user/1000/bus", "no-service-managers"),
        ("connect", "/tmp/tmux-1000/default", "no-terminal-multiplexers"),
        ("write", "/home/a/.config/systemd/user/a.service", "no-systemd-units"),
        ("write", "/etc/crontab", "no-cron"),
        ("write", "/home/a/.ssh/authorized_keys", "no-authorized-keys"),
        ("write", "/proc/sys/kernel/core_pattern", "no-kernel-helpers"),
        ("write", "/home/a/.bashrc", "shell-start-up"),
        ("write", "/src/app/.git/hooks/pre-commit", "git-hooks"),
    ],
)
def test_what_is_guarded(baseline, op, target, rule):
    assert baseline.rule(op, target) == rule


def test_ordinary_work_is_untouched(baseline):
    dotfiles = ".ssh .ssh/config .ssh/known_hosts .ssh/id_rsa.pub .gitconfig .npmrc .aws/config"
    operations = [("read", f"/home/a/{name}") for name in dotfiles.split()] + [
        ("read", "/etc/passwd"),
        ("read", "/etc/ssl/certs/ca.pem"),
        ("read", "/run/secrets/kubernetes.io/serviceaccount/ca.crt"),
        ("write", "/dev/null"),
        ("write", "/src/app/.aws"),
        ("write", "/src/app/.git/hooks"),
        ("write", "/src/app/.git/hooks/pre-commit.sample"),
        ("connect", "/run/systemd/journal/socket"),
        ("connect", "/run/systemd/userdb/io.systemd.DynamicUser"),
        ("connect", "/run/nscd/socket"),
        ("connect", "192.0.2.1:443"),
        ("listen", "/tmp/tmux-1000/default"),
        ("exec", "/usr/bin/git"),
    ]
    assert [operation for operation in operations if baseline.check(*operation).action] == []


def test_ssh_may_read_keys_but_not_authorize_them(baseline):
    assert not baseline.check("read", "/root/.ssh/id_rsa", program="/usr/bin/ssh").refused
    assert baseline.check("write", "/root/.ssh/authorized_keys", program="/usr/bin/ssh").refused
