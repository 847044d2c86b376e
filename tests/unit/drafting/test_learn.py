import random
import string

import pytest

from ebpf_agent.policy.loader import load

W = "/home/alice/project"
REFUSED = {"verdict": "deny", "rule": "old-rule"}


@pytest.fixture
def learn(log, drafted):
    log.start()
    log.add("read", "/etc/ld.so.cache")
    return lambda *more: drafted("learn", "--agent", "bot", "--events", log.save(), *more)


def test_thousands_of_files_become_a_few_directories(log, learn):
    library = "/home/alice/.venvs/bot/lib/python3.12"
    log.add("read", *(f"{library}/site-packages/p{n % 40}/m{n}.py" for n in range(3000)))
    log.add("read", *(f"/srv/corpus/{n % 7}/{c}.txt" for n, c in enumerate(string.ascii_letters)))
    log.add("read", "/srv/other/one.txt")
    log.add("write", f"{W}/a/b.py")
    log.add("exec", "/usr/bin/git")
    policy = learn()
    assert len(policy.text.splitlines()) < 35
    wanted = [f"{library}/json/tool.py", "/srv/corpus/9/new.txt", "/srv/other/one.txt"]
    assert policy.allowed("read", *wanted, "/srv/other/two.txt", "/etc/passwd") == wanted
    assert policy.allowed("write", "/w/new", f"{W}/new", *wanted, workspace="/w") == ["/w/new"]
    assert policy.allowed("exec", "/usr/bin/git", "/usr/bin/curl", f"{W}/x") == ["/usr/bin/git"]
    assert policy.allows("write", "/dev/null") and not policy.allows("connect", "192.0.2.1:443")


@pytest.mark.parametrize(
    "template",
    [
        "/tmp/tmp{python}",
        "/tmp/{python}",
        "/tmp/tmp.{letters}{letters}",
        "/tmp/cc{letters}.s",
        "/tmp/pip-install-{python}/a/b",
        "/tmp/go-build{pid}/b001/x",
        "/dev/shm/sem.{letters}",
        "/proc/{pid}/task/{pid}/comm",
        "/dev/pts/{pid}",
        "/home/alice/.bot/sessions/{uuid}.jsonl",
        "/home/alice/.bot.json.tmp.{pid}",
        "/var/log/bot/run-{date}.log",
        "/usr/lib/python3.11/json/__pycache__/tool.pyc.{pid}",
    ],
)
def test_the_next_run_has_other_temporary_names(log, learn, template):
    def name():
        return template.format(
            python="".join(rng.choices(string.ascii_lowercase + string.digits + "_", k=8)),
            letters="".join(rng.choices(string.ascii_letters + string.digits, k=6)),
            pid=rng.randrange(2, 10 ** rng.randint(2, 7)),
            uuid="-".join(rng.randbytes(size).hex() for size in (4, 2, 2, 2, 6)),
            date=f"2027-0{rng.randint(1, 9)}-{rng.randint(10, 28)}",
        )

    rng = random.Random(template)
    log.add("write", name())
    policy, later = learn(), [name() for _ in range(50)]
    assert policy.allowed("write", *later) == later
    assert not policy.allowed("write", "/tmp/report.pdf", "/home/alice/.bot.json", "/dev/tty1")


def test_no_wildcard_takes_in_credentials(log, learn):
    busy = ["/etc", "/etc/ssl", "/home/alice", "/home/alice/.config/gh", "/home/alice/.cargo"]
    busy += ["/srv/app", "/srv/app-secrets", "/var/lib/kubelet", "/run", W]
    log.add("read", *(f"{place}/{name}" for place in busy for name in string.ascii_lowercase))
    policy = learn()
    assert policy.allows("read", "/srv/app/new")
    shut = [f"{place}/token.yml" for place in busy if place not in ("/srv/app", W)]
    shut += [f"{W}/.env", f"{W}/deploy/tls.key", f"{W}/secrets/db", "/srv/app/.netrc"]
    assert not policy.allowed("read", *shut)


def test_a_secret_that_was_used_is_granted_by_name(log, learn):
    log.add("read", f"{W}/.env", f"{W}/main.py", f"{W}/secrets/a", "/opt/v/site-packages/secrets/a")
    wanted = [f"{W}/.env", f"{W}/secrets/a", "/opt/v/site-packages/secrets/b"]
    assert learn().allowed("read", *wanted, f"{W}/sub/.env", f"{W}/secrets/b") == wanted


def test_a_home_is_not_granted_for_being_the_workspace(log, learn):
    log.start(workspace="/home/alice")
    log.add("write", "/home/alice/notes")
    paths = "/home/alice/notes", "/home/alice/mail"
    assert learn().allowed("read", *paths, workspace="/home/alice") == ["/home/alice/notes"]


def test_what_baseline_shuts_is_never_granted(log, learn):
    log.add("read", "/home/alice/.aws/credentials")  # under a profile without baseline
    log.add("read", "/home/alice/.ssh/work", program="/usr/bin/ssh")
    log.add("connect", "/run/docker.sock")
    log.add("write", f"{W}/a", f"{W}/.git/hooks/pre-commit")
    policy = learn()
    assert "~/.aws" not in policy.text and "docker" not in policy.text
    assert "no-cloud-credentials" in policy.notes
    assert policy.allows("read", "/home/alice/.ssh/work", program="/usr/bin/ssh")
    assert not policy.allows("read", "/home/alice/.ssh/work", program="/usr/bin/ssh-add")
    assert not policy.allows("write", f"{W}/.git/hooks/pre-commit")


@pytest.mark.parametrize(
    "outcome",
    [REFUSED, REFUSED | {"enforced": False}, REFUSED | {"verdict": "flag"}, {"decider": "gate"}],
)
def test_what_was_objected_to_stays_shut_beneath_a_wildcard(log, learn, outcome):
    log.add("read", f"{W}/a", *(f"/srv/data/{name}" for name in "abcdef"))
    log.add("read", f"{W}/customers.csv", "/srv/data/payroll", "/srv/elsewhere", **outcome)
    log.add("exec", "/usr/bin/curl", **outcome)
    log.add("connect", "192.0.2.1:443", **outcome)
    policy = learn()
    paths = f"{W}/b", f"{W}/customers.csv", "/srv/data/payroll", "/srv/elsewhere"
    assert policy.allowed("read", *paths) == [f"{W}/b"]
    assert not policy.allows("exec", "/usr/bin/curl")
    assert not policy.allows("connect", "192.0.2.1:443")
    assert "(5 in all)" in policy.notes


def test_a_refused_socket_stays_shut_beneath_a_wildcard(log, learn):
    log.add("connect", "/srv/app/1234.sock", "@app-1234")
    log.add("connect", "/srv/app/5678.sock", "@app-5678", **REFUSED)
    sockets = "/srv/app/1234.sock", "@app-4321", "/srv/app/5678.sock", "@app-5678"
    assert learn().allowed("connect", *sockets) == list(sockets[:2])


def test_a_refused_command_of_a_program_that_is_needed(log, learn):
    log.add("exec", "/usr/bin/git", args=["git", "status"])
    log.add("exec", "/usr/bin/git", args=["git", "push", "--force"], **REFUSED)
    policy = learn()
    assert policy.allows("exec", "/usr/bin/git", "status")
    assert not policy.allows("exec", "/usr/bin/git", "push", "--force")


def test_hosts_and_not_addresses(log, learn):
    log.add("connect", "192.0.2.1:443", "[2001:db8::1]:443", host="api.example.com")
    log.add("connect", "192.0.2.53:53", "198.51.100.7:5432", "/run/app.sock")
    log.add("connect", "127.0.0.1:50051", host="localhost")
    log.add("connect", "127.0.0.2:4000", host="llm.example.com")
    policy = learn()
    assert policy.allows("connect", "llm.example.com:4000")
    assert policy.allows("connect", "192.0.2.9:443", host="api.example.com")
    wanted = ["198.51.100.7:5432", "127.0.0.1:50051", "/run/app.sock"]
    others = ["192.0.2.1:443", "api.example.com:22", "127.0.0.1:5432", "192.0.2.53:53"]
    assert policy.allowed("connect", *wanted, *others) == wanted
    assert "No host name was recorded for 198.51.100.7" in policy.notes


def test_the_port_of_its_own_server_may_change(log, learn):
    log.add("listen", "127.0.0.1:41234")
    log.add("connect", "127.0.0.1:41234")
    policy = learn()
    assert policy.allowed("listen", "127.0.0.1:39999", "0.0.0.0:39999") == ["127.0.0.1:39999"]
    assert policy.allows("connect", "127.0.0.1:39999")


ODD = ["a\nb", "x: y #", "[a]{b}", "\x1b[2J", "é日😀", "'\"\\", " ", "~", "\u202e", "\x85", "null"]
UNSPELLABLE = ["*", "??????", "**", "\udcff", "\udc80x", "${workspace}", "[REDACTED]"]


def test_any_name_gives_a_valid_policy_and_none_gains_a_wildcard(log, learn):
    names = ODD + UNSPELLABLE
    log.add("read", *(f"/etc/{name}" for name in names), "/etc/" + "/".join(["é" * 100] * 21))
    log.add("read", "/srv/deep" + "/a" * 2000)
    log.add("exec", *(f"/usr/bin/{name}" for name in names))
    log.add("write", *(f"/srv/out/{name}" for name in names), f"{W}/x")
    log.add("write", *(f"{W}/odd/{name}" for name in names), **REFUSED | {"rule": "a\nb: c"})
    log.add("connect", *(f"@{name}" for name in names))
    log.add("connect", "192.0.2.1:443", host="*.example.com")
    policy = learn()
    assert policy.text.isascii() and all(map(str.isprintable, policy.text.split("\n")))
    assert all(policy.allows("read", f"/etc/{name}") for name in ODD)
    assert all(policy.allows("write", f"/srv/out/{name}") for name in names)
    assert not policy.allowed("write", *(f"{W}/odd/{name}" for name in names))
    assert not policy.allows("read", "/etc/passwd")
    assert not policy.allows("exec", "/usr/bin/python")
    assert not policy.allowed("connect", "@other", "evil.example.com:443")
    assert "no safe pattern" in policy.notes


def test_the_order_of_events_makes_no_difference(log, learn):
    log.add("read", *(f"/srv/{a}/{b}" for a in "abc" for b in "uvwxyz"[: ord(a) - 94]))
    log.add("connect", *(f"192.0.2.{n}:{80 + n % 3}" for n in range(9)))
    log.add("exec", *(f"/usr/bin/{name}" for name in "abcdef"))
    first = learn().text
    log.lines[1:] = reversed(log.lines[1:])
    assert learn().text == first


def test_an_instance_takes_in_its_sub_agents_and_no_others(log, drafted):
    parent = log.start()
    log.add("read", "/srv/parent")
    log.start()
    log.add("read", "/srv/stranger")
    log.start("bot/helper", parent=parent, workspace="/srv")
    log.add("read", "/srv/child")
    policy = drafted("learn", "--agent", parent["instance"], "--events", log.save())
    paths = "/srv/parent", "/srv/child", "/srv/stranger"
    assert policy.allowed("read", *paths) == ["/srv/parent", "/srv/child"]


@pytest.mark.parametrize("agent", [*load(None).profiles, "self-protection"])
def test_a_draft_does_not_take_a_built_in_name(log, drafted, agent):
    log.start(agent)
    log.add("read", "/srv/a")
    assert drafted("learn", "--agent", agent, "--events", log.save()).profile == f"{agent}-agent"


def test_a_log_that_is_not_enough(log, command):
    log.start()
    log.add("exec", "/usr/bin/true")
    for agent, cause in ("bot", "record: [exec, read"), ("nobody", "no operation"):
        result = command("learn", "--agent", agent, "--events", log.save())
        assert (result.exit_code, result.stdout, cause in result.stderr) == (2, "", True)


def test_a_file_as_people_save_it(log, learn, command):
    log.add("read", "/srv/\udcff/x")
    saved = b"\xef\xbb\xbf" + b"".join(log.lines).replace(b"\n", b"\r\n") + b"\r\n"
    assert command("learn", "--agent", "bot", "--events", "-", input=saved).stdout == learn().text


@pytest.mark.parametrize("line", [b'{"id": 3, "ti', b"[]", b"\xff", b"[" * 9999, b'{"op": 1}'])
def test_a_bad_line_is_named(log, learn, command, line):
    log.lines.append(line)
    result = command("learn", "--agent", "bot", "--events", log.save())
    assert (result.exit_code, "events.jsonl:3: not an event" in result.stderr) == (2, True)
