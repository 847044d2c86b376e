"""Shell completion."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from ebpf_agent.cli.main import main

# Calls the function that bash has been told to, as a press of Tab does.
COMPLETE = r"""
eval "$(ebpf-agent completion bash)"
[[ $(complete -p ebpf-agent) =~ -F\ ([^ ]+) ]] && function=${BASH_REMATCH[1]}
for line; do
    read -ra COMP_WORDS <<<"ebpf-agent $line"
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMPREPLY=()
    $function ebpf-agent
    echo "${COMPREPLY[*]}"
done
"""


def test_bash_completes_commands_options_and_choices():
    lines = {
        "appr": "approvals approve",
        "policy val": "validate",
        "approve 3f9a --f": "--for",
        "events --verdict d": "deny",
    }
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(
        ["bash", "-c", COMPLETE, "bash", *lines], env=env, capture_output=True, text=True
    )
    assert (result.stdout.splitlines(), result.stderr) == (list(lines.values()), "")


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_each_shell_gets_its_own_script(shell):
    script = CliRunner().invoke(main, ["completion", shell]).output
    assert f"_EBPF_AGENT_COMPLETE={shell}_complete" in script


def test_another_shell_is_refused():
    result = CliRunner().invoke(main, ["completion", "csh"])
    assert result.exit_code == 2 and "'bash', 'zsh', 'fish'" in result.output
