"""Asks a long-lived child, in lines of JSON. It answers in ATBASH's shape."""

import asyncio
import os
import secrets
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any, cast

import msgspec

from ebpf_agent.deciders import files, terms
from ebpf_agent.deciders.client import Client, TransientError
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.errors import InputError
from ebpf_agent.policy.decider_schema import Decider

MAX_LINE = 1 << 20
MAX_UNREAD = 16 << 20  # bytes of questions
MAX_SILENCE = 30.0  # seconds, or the timeout if that is longer
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0  # between starts

_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}


class _Reply(msgspec.Struct):
    id: str
    verdict: Any = None
    allow: Any = msgspec.UNSET
    reason: Any = None


class _Child(asyncio.SubprocessProtocol):
    """One run of the command."""

    def __init__(self) -> None:
        self.exited = asyncio.Event()
        self.is_usable = True
        self.has_answered = False
        self.has_babbled = False  # since its last answer
        self.owes_since: float | None = None
        self._waiting: dict[str, asyncio.Future[_Reply]] = {}
        self._output = bytearray()

    async def ask(self, request: dict[str, object]) -> _Reply:
        if self._input.get_write_buffer_size() > MAX_UNREAD:
            self.kill("the command does not read its input")
        if not self.is_usable:
            raise TransientError("the command has stopped")
        # An ID that can't be guessed, in case the child prints an agent's text.
        key = secrets.token_hex(16)
        reply = self._waiting[key] = asyncio.Future[_Reply]()
        self.owes_since = self.owes_since or time.monotonic()
        self._input.write(msgspec.json.encode({"id": key, **request}) + b"\n")
        try:
            return await reply
        finally:
            del self._waiting[key]

    def kill(self, cause: str) -> None:
        if self.is_usable:
            self.is_usable = False
            with suppress(ProcessLookupError):
                os.killpg(self._transport.get_pid(), signal.SIGKILL)
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(TransientError(cause))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._input = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output += data
        if b"\n" in data:
            *lines, self._output = self._output.split(b"\n")
            for line in filter(bytearray.strip, lines):
                self._take(line)
        if len(self._output) > MAX_LINE:
            self._output.clear()
            self.kill(f"the command wrote a line of more than {MAX_LINE >> 20} MiB")

    def process_exited(self) -> None:
        self.kill(f"the command exited with status {self._transport.get_returncode()}")
        if self._input.get_write_buffer_size():
            self._input.abort()
        self._transport.close()
        self.exited.set()

    def _take(self, line: bytearray) -> None:
        try:
            reply = msgspec.json.decode(line, type=_Reply)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            self.has_babbled = True
            return
        if (waiting := self._waiting.get(reply.id)) and not waiting.done():
            waiting.set_result(reply)
            self.has_answered, self.has_babbled = True, False
            is_idle = all(each.done() for each in self._waiting.values())
            self.owes_since = None if is_idle else time.monotonic()


class CommandClient(Client):
    def __init__(self, config: Decider) -> None:
        self._command = config.command
        self._patience = max(MAX_SILENCE, config.timeout)
        self._token = files.Token(config.token_file)
        token = {"TOKEN_FILE": config.token_file} if config.token_file else {}
        self._environment = _ENVIRONMENT | token
        self._child: _Child | None = None
        self._starting = asyncio.Lock()
        self._pause = self._next_start = 0.0

    async def start(self) -> None:
        try:
            await self._running_child()
        except DeciderError as error:
            raise InputError(f"{error}.") from error

    async def ask(self, question: Question) -> Answer:
        child = await self._running_child()
        agent = terms.parties(question)["subject"]["id"]
        facts = terms.about_operation(question) | terms.about_agent(question)
        try:
            reply = await child.ask({"agent": agent, "op": question.op, **facts})
        finally:
            self.trouble = "the command wrote lines that are no answers" * child.has_babbled
        self._token.headers()  # so that a token that has been replaced is hidden too
        return _answer(reply, self._token.hide(str(reply.reason or "")))

    async def close(self) -> None:
        if self._child:
            self._child.kill("the command was stopped")
            await self._child.exited.wait()

    async def _running_child(self) -> _Child:
        async with self._starting:
            if child := self._child:
                if child.owes_since and time.monotonic() - child.owes_since > self._patience:
                    child.kill("the command hung")
                if child.is_usable:
                    return child
                await child.exited.wait()
                self._child = None
                if child.has_answered:
                    self._pause = 0
            self.trouble = "the command keeps stopping"
            await asyncio.sleep(self._next_start - time.monotonic())
            self.trouble = ""
            self._pause = min(2 * self._pause or FIRST_PAUSE, LONGEST_PAUSE)
            self._next_start = time.monotonic() + self._pause
            self._child = await self._spawn()
            return self._child

    async def _spawn(self) -> _Child:
        try:
            _, child = await asyncio.get_running_loop().subprocess_exec(
                _Child,
                *self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None,
                env=self._environment,
                cwd="/",
                start_new_session=True,
            )
        except OSError as error:
            raise DeciderError(f"Can't run {self._command[0]}: {error.strerror}") from error
        return child


def _answer(reply: _Reply, reason: str) -> Answer:
    match reply.verdict:
        case "ALLOW":
            return Answer(reply.allow is True or reply.allow is msgspec.UNSET, reason)
        case "BLOCK":
            return Answer(False, reason)
        case "HOLD":
            return Answer(False, reason, needs_person=True)
        case "ERROR":
            raise DeciderError(f"the command failed: {reason or 'it gave no reason'}")
    raise DeciderError("the command's verdict is none of ALLOW, BLOCK, HOLD and ERROR")
