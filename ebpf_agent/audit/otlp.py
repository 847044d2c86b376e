"""Events as OpenTelemetry log records, over OTLP/HTTP in its JSON encoding."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from importlib.metadata import version
from urllib.parse import urlsplit

import aiohttp
import msgspec

from ebpf_agent.audit.event import Facts, read_facts
from ebpf_agent.errors import Error

_TIMEOUT = 30  # seconds
_NEVER = HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE
_MAX_REPLY = 1 << 16
_SEVERITIES = {"allow": (9, "INFO"), "flag": (13, "WARN")}
_REFUSAL = 17, "ERROR"

log = logging.getLogger(__name__)


class Collector:
    name = "otlp"

    def __init__(self, endpoint: str, headers: Sequence[tuple[str, str]], node: str) -> None:
        url = urlsplit(endpoint)
        self._url = (url if url.path.strip("/") else url._replace(path="/v1/logs")).geturl()
        self._host = url.netloc
        self._headers = [*headers, ("Content-Type", "application/json")]
        self._scope = {"name": "ebpf-agent", "version": version("ebpf-agent")}
        self._resource = [_text("service.name", "ebpf-agent"), _text("host.name", node)]
        self._session: aiohttp.ClientSession | None = None
        self.rejected = 0

    async def send(self, lines: Sequence[bytes]) -> int:
        status = await self._post(lines)
        # One record must not hold up the rest for ever, nor a wrong address use them all up.
        while status in _NEVER and len(lines) > 1:
            lines = lines[: len(lines) // 2]
            status = await self._post(lines)
        if status in _NEVER and await self._post([]) // 100 == 2:
            status = await self._post(lines)
            if status in _NEVER:
                self._reject(1)
                return 1
        if status // 100 != 2:
            raise Error(f"{self._host} answered with HTTP status {status}")
        return len(lines)

    async def _post(self, lines: Sequence[bytes]) -> int:
        records = [_record(facts, line) for line in lines if (facts := read_facts(line))]
        scope = {"scope": self._scope, "logRecords": records}
        logs = {"resource": {"attributes": self._resource}, "scopeLogs": [scope]}
        self._session = self._session or aiohttp.ClientSession(
            headers=self._headers, timeout=aiohttp.ClientTimeout(_TIMEOUT)
        )
        body = msgspec.json.encode({"resourceLogs": [logs]})
        try:
            async with self._session.post(self._url, data=body, allow_redirects=False) as reply:
                answer = await reply.content.read(_MAX_REPLY)
        except (aiohttp.ClientError, TimeoutError) as error:
            # The text of other errors may hold the URL, with any secret in it.
            cause = error if isinstance(error, OSError) and str(error) else type(error).__name__
            raise Error(f"no answer from {self._host}: {cause}") from error
        with suppress(ValueError, LookupError, TypeError):
            self._reject(int(msgspec.json.decode(answer)["partialSuccess"]["rejectedLogRecords"]))
        return reply.status

    def _reject(self, count: int) -> None:
        if count > 0:
            if not self.rejected:
                log.error("%s refuses some records for good; they stay in the log", self._host)
            self.rejected += count

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _record(facts: Facts, line: bytes) -> dict[str, object]:
    number, severity = _SEVERITIES.get(facts.verdict, _REFUSAL)
    return {
        "timeUnixNano": str(facts.time),
        "severityNumber": number,
        "severityText": severity,
        "body": {"stringValue": line.decode()},
        "attributes": [
            {"key": "ebpf_agent.id", "value": {"intValue": str(facts.id)}},
            _text("ebpf_agent.agent", facts.agent),
            _text("ebpf_agent.op", facts.op),
            _text("ebpf_agent.verdict", facts.verdict),
        ],
    }


def _text(key: str, value: str) -> dict[str, object]:
    return {"key": key, "value": {"stringValue": value.encode(errors="backslashreplace").decode()}}
