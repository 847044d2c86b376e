"""What AuthZEN and agentguard's HTTP dialect have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import aiohttp
import msgspec

from ebpf_agent.deciders import files
from ebpf_agent.deciders.client import Client, TransientError
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.policy.decider_schema import Decider

MAX_REPLY = 1 << 20
_TRANSIENT = 408, 429, 502, 503, 504


class Decision(msgspec.Struct):
    decision: bool
    reason: Any = None
    context: dict[str, Any] | None = None


class _Decisions(msgspec.Struct):
    evaluations: list[Decision]


class HttpClient(Client):
    execute_all: ClassVar[dict[str, object]]  # how a batch asks for every answer

    def __init__(self, config: Decider) -> None:
        self._address = config.address
        self._token = files.Token(config.token_file)
        self._tls = files.tls_context(config.tls) if config.tls else None
        self._server_name = config.tls.server_name if config.tls else None
        if config.address.startswith("unix:"):
            self._url = "http://localhost"
        elif "://" in config.address:
            self._url = config.address
        else:
            self._url = f"{'https' if config.tls else 'http'}://{config.address}"

    @abstractmethod
    def evaluation(self, question: Question) -> dict[str, Any]: ...

    @abstractmethod
    def reason(self, decision: Decision) -> object:
        """Raises `DeciderError` if the decision stands for a failure."""

    async def ask(self, question: Question) -> Answer:
        answer = self._answer(await self._post("evaluation", self.evaluation(question), Decision))
        if isinstance(answer, DeciderError):
            raise answer
        return answer

    def bytes_in_batch(self, question: Question) -> int:
        return len(msgspec.json.encode(self.evaluation(question)))

    async def ask_batch(self, questions: Sequence[Question]) -> list[Answer | DeciderError]:
        body = {"evaluations": list(map(self.evaluation, questions)), **self.execute_all}
        decisions = (await self._post("evaluations", body, _Decisions)).evaluations
        if len(decisions) != len(questions):
            raise DeciderError(f"{len(questions)} questions got {len(decisions)} answers")
        return list(map(self._answer, decisions))

    async def close(self) -> None:
        await self._session.close()

    def _answer(self, decision: Decision) -> Answer | DeciderError:
        try:
            reason = self.reason(decision) or ""
        except DeciderError as error:
            return DeciderError(self._token.hide(f"{self._address} {error}"))
        return Answer(decision.decision, self._token.hide(str(reason)))

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        connector: aiohttp.BaseConnector
        if self._address.startswith("unix:"):
            connector = aiohttp.UnixConnector(self._address.removeprefix("unix:"), limit=0)
        else:
            connector = aiohttp.TCPConnector(ssl=self._tls or True, limit=0)
        return aiohttp.ClientSession(
            connector=connector,
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
        )

    async def _post[T](self, endpoint: str, body: object, shape: type[T]) -> T:
        try:
            async with self._session.post(
                f"{self._url}/access/v1/{endpoint}",
                data=msgspec.json.encode(body),
                headers=self._token.headers(),
                server_hostname=self._server_name,
                allow_redirects=False,
            ) as response:
                reply = bytearray()
                async for chunk in response.content.iter_any():
                    reply += chunk
                    if len(reply) > MAX_REPLY:
                        raise self._failure(f"sent more than {MAX_REPLY >> 20} MiB")
        except aiohttp.ClientSSLError as error:
            raise self._failure(f"failed the TLS handshake: {error.__cause__}") from None
        except (aiohttp.ClientConnectionError, OSError) as error:
            cause = f"can't be reached: {error.__cause__ or error}"
            raise self._failure(cause, TransientError) from None
        except aiohttp.ClientError:
            raise self._failure("sent a reply that is not valid HTTP") from None
        if response.status != 200:
            cause = f"failed with status {response.status}: {reply.decode(errors='replace')}"
            kind = TransientError if response.status in _TRANSIENT else DeciderError
            raise self._failure(cause, kind)
        try:
            return msgspec.json.decode(reply, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self._failure(f"sent no decision: {error}") from None

    def _failure(self, cause: str, kind: type[DeciderError] = DeciderError) -> DeciderError:
        return kind(self._token.hide(f"{self._address} {cause}"))
