import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from ebpf_agent.cli.main import main


@pytest.fixture
def run(rules, tmp_path):
    (tmp_path / "key").touch()
    rules(
        f"file: {{path: {tmp_path}/key}}, except_program: /x/ssh, action: deny, reason: Private.",
        "exec: {program: '**/rm', args: ['-*h*', --force]}, action: kill-agent",
        "file: {path: '${workspace}/notes'}, action: flag",
    )

    def invoke(command, *args):
        profile = ["--profile", "p"] if command == "check" else []
        words = ["policy", command, tmp_path / "policy.yaml", *profile, *args]
        return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)

    return invoke


def test_validate(run, tmp_path):
    assert re.fullmatch(r"Valid: policy \w+, 3 rules; .*\n", run("validate").output)
    (tmp_path / "policy.yaml").write_text("version: 1\nprofile:\n")
    result = run("validate")
    assert result.exit_code == 2
    assert "policy.yaml:2: unknown key 'profile'; did you mean 'profiles'?" in result.output


@pytest.mark.parametrize(("default", "warns"), [("allow", True), ("flag", True), ("deny", False)])
def test_validate_warns_of_a_host_denial_that_is_not_complete(run, rules, default, warns):
    rules("connect: {host: example.com}, action: deny", default=f"{{connect: {default}}}")
    result = run("validate")
    assert (result.exit_code, "policy.yaml:5: warning: " in result.stderr) == (0, warns)


def test_check_judges_a_name(run, rules):
    rules("connect: {host: example.com}, action: deny")
    assert run("check", "connect", "Example.com:443").exit_code == 1
    assert run("check", "connect", "example.org:443").exit_code == 0


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_check_sees_through_links(run, tmp_path, link):
    link(tmp_path / "second", tmp_path / "key")
    result = run("check", "read", tmp_path / "second")
    assert result.exit_code == 1
    assert f"rule r0 of p ({tmp_path}/policy.yaml:5)\n  Private." in result.output
    assert run("check", "read", tmp_path / "second", "--program", "/x/ssh").exit_code == 0


def test_check_takes_arguments_that_start_with_a_dash(run):
    result = run("check", "exec", "rm", "-rhf", "--force", "--json")
    assert (result.exit_code, json.loads(result.output)["verdict"]) == (1, "kill-agent")
    assert run("check", "exec", "rm", "--", "--json").exit_code == 0


def test_check_takes_marks_and_names_the_decider(run, rules):
    rules(
        "file: {path: /srv/data}, action: ask, mark: data",
        "connect: {port: 443}, when_marked: data, action: deny",
    )
    output = run("check", "read", "/srv/data").output
    assert "decider human would be asked first" in output and "set the mark data" in output
    fields = json.loads(run("check", "read", "/srv/data", "--json").output)
    assert (fields["verdict"], fields["decider"], fields["marks"]) == ("ask", "human", ["data"])
    marks = [], ["--mark", "data"], ["--mark", "data", "--mark", "dta"]
    assert [run("check", "connect", "192.0.2.1:443", *m).exit_code for m in marks] == [0, 1, 2]


def test_a_flagged_operation_goes_ahead(run, tmp_path):
    result = run("check", "write", tmp_path / "notes", "--workspace", tmp_path, "--json")
    assert (result.exit_code, json.loads(result.output)["rule"]) == (0, "r2")


@pytest.mark.parametrize(
    "words",
    [
        "connect *.example.com:443",
        "listen example.com:443",
        "connect 192.0.2.1",
        "read /a --jsno",
        "read /a --profile q",
        "open /a",
    ],
)
def test_bad_usage(run, words):
    assert run("check", *words.split()).exit_code == 2


def test_the_examples_in_the_reference_are_valid(policy):
    page = (Path(__file__).parents[3] / "docs/policy.md").read_text()
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        policy(example)
