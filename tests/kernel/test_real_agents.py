"""Real agents on a scripted model: each is found, and each does its work under `baseline`."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebpf_agent.api.enrol_client import enrol
from tests.agents import roster
from tests.agents.model import DONE
from tests.kernel.discovering import model, watcher, watching  # noqa: F401 (fixtures)
from tests.kernel.harness import ALICE, Process, make
from tools.programs.real_agents import FRAMEWORKS

# ruff: noqa: F811

HEAVY = pytest.mark.slow, pytest.mark.soak
SUSPECTED = "bundled", "ten_lines"


def prepare(tmp, name, model):
    """Returns a function that runs a command in a new home of Alice's."""
    home = tmp / name
    env = roster.furnish(home, model.url)
    subprocess.run(["chown", "-R", f"{ALICE}:{ALICE}", home], check=True)

    def run(command, **options):
        done = subprocess.run(
            command,
            cwd=home / "project",
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("phaseo-agent-sdk", "ten_lines") else pytest.param(name, marks=HEAVY)
        for name in roster.COMMANDS
    ],
)
def test_an_agent_is_found_and_works_under_baseline(watcher, model, tmp, name):
    command, daemon = roster.COMMANDS[name], watcher.daemon
    loose, governed = prepare(tmp, "loose", model), prepare(tmp, "governed", model)

    def as_run_does():
        enrol("tester", "baseline", workspace=str(tmp / "governed/project"))

    with (
        Process(lambda: loose(command), uid=ALICE) as first,
        Process(lambda: governed(command, preexec_fn=as_run_does), uid=ALICE) as second,
    ):
        first.start_step()
        second.start_step()
        outputs = first.result(), second.result()
    for home, output in zip(("loose", "governed"), outputs, strict=True):
        assert (tmp / home / "project/done").read_text() == DONE, output

    [finding] = watcher.inventory()
    state = "suspected" if name in SUSPECTED else "ungoverned"
    assert (finding["id"], finding["state"], finding["user"]) == (name, state, "alice")
    assert f"talks to a model at {model.endpoint}" in finding["evidence"]
    assert finding["wrapped"] == (name == "phaseo-agent-sdk")
    events = daemon.events()
    assert [e for e in events if e["verdict"] in ("deny", "kill")] == []
    sub_agents = {e["agent"] for e in events if e["op"] == "start" and "/" in e["agent"]}
    servers = {f"{id}/mcp-server-filesystem" for id in (name, "tester@alice")}
    assert sub_agents == (servers if name == "openai-agents" else set())


@pytest.mark.slow
@pytest.mark.soak
def test_no_look_alike_is_taken_for_an_agent(watcher, model, tmp):
    [packages] = FRAMEWORKS.glob("lib/*/site-packages")
    python, pip = roster.PYTHON, f"{roster.PYTHON} -m pip --disable-pip-version-check"
    chat = "import openai; openai.OpenAI().chat.completions.create(model='m', messages=[])"
    complete = "import jedi; assert jedi.Script('import langgraph.graph as g; g.').complete()"
    test = make(tmp / "test_sum.py", "import os\ndef test(): assert not os.system('true')\n")
    source = make(tmp / "hello.c", "int main(void) { return 0; }\n")
    makefile = make(tmp / "Makefile", f"all:\n\tcc -c {source} && :\n\tcc hello.o && ./a.out\n")
    [metadata] = packages.glob("langgraph-*.dist-info")
    wheel = f"{metadata.stem}-py3-none-any.whl"
    scripts = [
        f"{python} -c 'import langgraph.prebuilt'",
        f'{python} -c "{chat}"',
        f"{python} -m pytest -q -p no:cacheprovider {test}",
        f'{python} -c "{complete}"',
        f"{python} -m zipfile -c {wheel} {packages}/langgraph {metadata}"
        f" && {pip} install -q --no-index --no-deps --target site-packages {wheel}",
        f"{pip} list",
        f"grep -rl import {packages}/langgraph {packages}/agents",
        f'curl -s -H "Authorization: Bearer $OPENAI_API_KEY" {model.url}/models; ls; ls',
        f"{roster.CODEX_COMMAND} --version",
        f"make -f {makefile}",
        "CLAUDECODE=1 bash -lic 'sh -c ls; sh -c ls; exit'",
    ]

    def attempt(number):
        prepare(tmp, str(number), model)(["sh", "-c", scripts[number]], user=ALICE)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(attempt, range(len(scripts))))
    assert sorted(watcher.found()) == [("curl", "client"), (python.resolve().name, "client")]
