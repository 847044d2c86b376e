import pytest


@pytest.fixture
def source(tmp_path):
    def save(spec):
        head = "apiVersion: agent-assembly/v1\nkind: Policy\nmetadata: {name: Team bot}\nspec:\n"
        path = tmp_path / "assembly.yaml"
        path.write_text(head + "".join(f"  {line}\n" for line in spec))
        return path

    return save


@pytest.fixture
def convert(source, drafted):
    return lambda *spec, options=(): drafted("import", source(spec), *options)


def test_network(convert):
    policy = convert(
        "network: {allowlist: [API.example.com, '*.example.org', 192.0.2.1, 'a*.com']}"
    )
    wanted = ["api.example.com:22", "a.b.example.org:443", "192.0.2.1:80"]
    assert policy.allowed("connect", *wanted, "example.org:443", "ab.com:443") == wanted
    assert (policy.profile, "Line 5: a*.com is left out" in policy.notes) == ("Team-bot", True)


@pytest.mark.parametrize(
    ("spec", "reaches"),
    [
        (["scope: global"], True),
        (["network:"], True),
        (["network: {allowlist: ['*']}"], True),
        (["network: {allowlist: []}"], False),
        (["network: {}"], False),
        (["network: {allowlist: ['*']}", "capabilities: {deny: [network_outbound]}"], False),
        (["capabilities: {allow: [file_read]}"], False),
        (["capabilities: {allow: []}"], True),
    ],
)
def test_an_empty_list_is_not_an_absent_one(convert, spec, reaches):
    assert convert(*spec).allows("connect", "192.0.2.1:443") == reaches


def test_filesystem(convert):
    policy = convert("filesystem: {write: {allow: [/srv/out/, /srv//./b, '/srv/*']}}")
    wanted = ["/dev/null", "/srv/out", "/srv/out/a/b", "/srv/b/c"]
    assert policy.allowed("write", *wanted, "/srv/outer", "/srv/c/d") == wanted
    assert policy.allows("read", "/srv/outer")
    assert not convert("filesystem: {read: {allow: []}}").allows("read", "/srv/a")


def test_the_agent_itself_needs_a_runtime(convert):
    spec = "capabilities: {deny: [terminal_exec]}", "filesystem: {read: {allow: [/srv]}}"
    assert convert(*spec).notes.count("--runtime") == 2
    policy = convert(*spec, options=["--runtime", "/opt/bot/**"])
    assert policy.allowed("exec", "/opt/bot/python", "/usr/bin/sh") == ["/opt/bot/python"]
    assert policy.allowed("read", "/opt/bot/a", "/srv/a", "/etc/a") == ["/opt/bot/a", "/srv/a"]


def test_all_that_has_no_equivalent_is_named(convert):
    keys = ["tools", "budget", "data", "schedule", "syscalls", "approval", "approval_timeout_secs"]
    denied = ["file_delete", "agent_spawn", "mcp_tool:git", "model:large"]
    policy = convert(
        *(f"{key}: 1" for key in keys), "scope: team:a", f"capabilities: {{deny: {denied}}}"
    )
    for word in (*keys, *denied, "scope"):
        assert f"{word} has no equivalent" in policy.notes
        assert f"{word} has no equivalent" in policy.text


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("netwrk: {}", "did you mean 'network'"),
        ("network: {allow: [a]}", "did you mean 'allowlist'"),
        ("network: [a]", "expected keys"),
        ("network: {allowlist: a}", "expected a list"),
        ("capabilities: {deny: [terminal]}", "did you mean 'terminal_exec'"),
        ("filesystem: {read: {allow: [srv]}}", "not an absolute path"),
        ("filesystem: {read: {allow: [/srv/..]}}", "'..'"),
    ],
)
def test_a_fault_is_named_with_its_line(source, command, spec, cause):
    result = command("import", source([spec]))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "assembly.yaml:5: " in result.stderr and cause in result.stderr
