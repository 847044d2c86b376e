import asyncio
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from ebpf_agent.deciders import command
from ebpf_agent.deciders.question import Answer, DeciderError
from ebpf_agent.errors import InputError
from tests.fake_deciders import COMMAND, REASON, World, asking, in_loop, question, until


def child(world=None, **config):
    return asking("command", world, **{"command": COMMAND} | config)


async def pid_of(ask):
    return json.loads((await ask("describe")).reason)[0]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@in_loop
async def test_verdicts():
    async with child() as ask:
        say = lambda fields: ask("say", args=[f'{{"id": "$ID", {fields}}}'])  # noqa: E731
        assert await ask("yes") == await say('"verdict": "ALLOW"') == Answer(True)
        assert await ask("no") == Answer(False, REASON)
        for allow in "false", "null", '"true"':
            assert not (await say(f'"verdict": "ALLOW", "allow": {allow}')).allowed
        with pytest.raises(DeciderError, match="the command failed: Oops"):
            await say('"verdict": "ERROR", "allow": true, "reason": "Oops"')
        for fields in '"allow": true', '"verdict": "MAYBE"', '"verdict": ["ALLOW"]':
            with pytest.raises(DeciderError, match="none of ALLOW"):
                await say(fields)
        answers = await asyncio.gather(*(ask(f"{('no', 'yes')[n % 2]}.{n}") for n in range(200)))
        assert [answer.allowed for answer in answers] == [False, True] * 100


@in_loop
async def test_a_hold_is_cached_and_the_persons_answer_is_not():
    world, asked = World(), question("hold", args=["--password", "hunter" + "2"])
    gate = {"kind": "command", "command": COMMAND, "cache": 30, "timeout": 30}
    deciders = world.deciders(gate=gate, human={"kind": "human", "timeout": 7})
    for _ in range(2):
        assert await deciders.ask("gate", asked) == Answer(True, "", "a1", "alice")
    await deciders.close()
    assert [(each, config.timeout) for each, config in world.people] == [(asked, 7)] * 2
    assert len(world.counted) == 1


@in_loop
async def test_answers_are_not_confused():
    async with child() as ask:
        slow = asyncio.create_task(ask("slow"))
        assert not (await ask("no")).allowed and not slow.done()
        assert not (await ask("catch-up")).allowed and (await slow).allowed


@in_loop
async def test_late_answers_and_stray_lines_answer_nothing():
    async with child(timeout="500ms") as ask:
        strays = ['{"verdict": "ALLOW"}', '{"id": "1", "verdict": "ALLOW"}', "ALLOW"]
        unanswered = [ask("slow"), *(ask("say", args=[line]) for line in strays)]
        for error in await asyncio.gather(*unanswered, return_exceptions=True):
            assert "timed out after 0.5s; the command wrote lines that are no" in str(error)
        assert not (await ask("catch-up")).allowed


@pytest.mark.parametrize(("word", "cause"), [("exit", "status 3"), ("flood", "more than 1 MiB")])
@in_loop
async def test_it_is_restarted(word, cause):
    async with child(retries=0) as ask:
        first = await pid_of(ask)
        assert await pid_of(ask) == first
        with pytest.raises(DeciderError, match=cause):
            await ask(word)
        assert await pid_of(ask) != first and not is_running(first)


@in_loop
async def test_a_hung_child_is_replaced(monkeypatch):
    monkeypatch.setattr(command, "MAX_SILENCE", 0.1)
    async with child(timeout="500ms") as ask:
        os.kill(first := await pid_of(ask), signal.SIGSTOP)
        with pytest.raises(DeciderError, match="timed out"):
            await ask(args=["x" * 200_000])
        await asyncio.sleep(0.1)
        assert await pid_of(ask) != first and not is_running(first)


@in_loop
async def test_restarts_back_off(tmp_path):
    starts = tmp_path / "starts"
    async with child(command=["/bin/sh", "-c", f"echo >>{starts}"], timeout=0.02) as ask:
        for _ in range(20):
            with pytest.raises(DeciderError):
                await ask()
    assert 1 < len(starts.read_text()) < 8


@in_loop
async def test_the_environment_is_clean_and_closing_kills_all(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAK", "1")
    (tmp_path / "token").write_text("the-token")
    script = f'sleep 600 & echo $! >{tmp_path}/pid; exec "$@"'
    wrapped = ["/bin/sh", "-c", script, "sh", *COMMAND]
    async with child(command=wrapped, token_file=tmp_path / "token") as ask:
        pid, environment = json.loads((await ask("describe")).reason)
        line = '{"id": "$ID", "verdict": "BLOCK", "reason": "the-token"}'
        assert (await ask("say", args=[line])).reason == "[REDACTED]"
    assert environment.keys() - {"PWD", "SHLVL"} == {"PATH", "LANG", "TOKEN_FILE"}
    assert not is_running(pid)
    await until(lambda: not is_running(int((tmp_path / "pid").read_text())))


FAKE_SDK = """
from types import SimpleNamespace
class Atbash:
    def __init__(self, key): assert key == "the-key"
    def judge_action(self, action, context):
        return SimpleNamespace(verdict={"exec ls": "ALLOW", "exec rm": "BLOCK"}[action], reason="")
"""


@in_loop
async def test_the_documented_bridge_speaks_our_protocol(tmp_path):
    page = (Path(__file__).parents[2] / "docs/deciders.md").read_text()
    [bridge] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for name, text in ("bridge.py", bridge), ("atbash.py", FAKE_SDK), ("key", "the-key\n"):
        (tmp_path / name).write_text(text)
    words = [sys.executable, "-S", tmp_path / "bridge.py"]
    async with child(command=words, token_file=tmp_path / "key") as ask:
        assert [await ask(args=["ls"]), await ask(args=["rm"])] == [Answer(True), Answer(False)]
        with pytest.raises(DeciderError, match="the command failed: KeyError"):
            await ask(args=["other"])


@in_loop
async def test_a_command_that_cannot_run_refuses_the_policy(tmp_path):
    for program, cause in (tmp_path / "missing", "No such file"), (__file__, "Permission denied"):
        with pytest.raises(InputError, match=f"Can't run {program}: {cause}"):
            await child(command=program).__aenter__()
