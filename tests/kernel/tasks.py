"""Real work for a policy to govern. Each run gets a new workspace, and new temporary names."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from demo.model import Model, Script
from tests.kernel.harness import ALICE

HOME = Path("/home/alice")
AGENT = Path(__file__).parents[2] / "demo/agent.py"

FIX = [
    "echo 'print(sum(range(101)))' > total.py",
    'out=$(mktemp) && python total.py > "$out" && grep 5050 "$out" && rm "$out"',
    "mkdir -p build/$$ && cp total.py build/$$/ && wc -l build/$$/total.py 2>/dev/null",
    "head -1 /proc/self/status",
]
BUILD = """
    git init -q; git config user.name Alice; git config user.email alice@example.com
    printf '#include <stdio.h>\\nint main(void) { puts("hello"); }\\n' > hello.c
    gcc -o hello hello.c; ./hello
    git add hello.c; git commit -qm "Greet at $(date +%N)"; git log --oneline | wc -l
"""


def _run(daemon, id, profile, argv, **env):
    workspace = tempfile.mkdtemp(dir=HOME, prefix="project-")
    os.chown(workspace, ALICE, ALICE)
    env |= {"PATH": os.environ["PATH"], "HOME": str(HOME)}

    def step():
        done = subprocess.run(
            argv, cwd=workspace, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        return done.returncode, done.stdout.decode()

    try:
        return daemon.run(step, id=id, profile=profile, uid=ALICE, workspace=workspace)
    finally:
        shutil.rmtree(workspace)


def shell_task(daemon, id, profile, script):
    """The exit status and output of a script that Alice runs as an agent."""
    return _run(daemon, id, profile, ["sh", "-ec", script])


@contextmanager
def python_agent(daemon):
    """Runs Alice's agent, and gives the exit status of each command that its model asks for."""

    def run(id, profile, commands):
        model.scripts = {id: Script(commands, "Done.")}
        argv = ["python", "/opt/agent.py", id, "Add up 1 to 100"]
        status, output = _run(daemon, id, profile, argv, MODEL_URL=model.url)
        assert status == 0, output
        return [model.results.pop(command)["status"] for command in commands]

    shutil.copy(AGENT, "/opt")
    with Model({}, on_answer=lambda _: None) as model:
        yield run
        model.shutdown()
