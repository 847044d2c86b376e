"""Tells a webhook of each new request. Nothing waits for that, or depends on it."""

import asyncio
import logging
from collections import Counter
from importlib import import_module
from typing import Any
lazy import html  # its table of entities would take 0.4 MB of every daemon

lazy import aiohttp

from ebpf_agent.deciders import files
from ebpf_agent.deciders.approvals_view import Approval
from ebpf_agent.deciders.client import TransientError
from ebpf_agent.errors import Error
from ebpf_agent.text import printable
lazy from ebpf_agent.policy.decider_schema import Decider

WINDOW = 60  # seconds
MAX_PER_AGENT = 10  # in any window
MAX_PER_WEBHOOK = 120  # likewise
TIMEOUT = 10  # seconds
RETRY_PAUSES = 2, 10  # seconds
MAX_TEXT = 1000  # characters of the operation in `text`

_LEFT_OUT = "held", "expires", "approver", "reusable", "may_decide"

log = logging.getLogger(__name__)


class Notifier:
    def __init__(self, node: str) -> None:
        self._node = node
        self._recent: Counter[int | str] = Counter()  # by agent, and by webhook
        self._skipped: Counter[str] = Counter()  # by webhook, since its last message
        self._tasks: set[asyncio.Task[None]] = set()

    def announce(self, approval: Approval, config: Decider, agent: int) -> None:
        if not (url := config.notify):
            return
        if self._recent[agent] >= MAX_PER_AGENT or self._recent[url] >= MAX_PER_WEBHOOK:
            self._skipped[url] += 1
            return
        self._recent.update([agent, url])
        asyncio.get_running_loop().call_later(WINDOW, self._age, agent, url)
        message = _message(approval, self._node, self._skipped.pop(url, 0))
        task = asyncio.create_task(_send(url, config, message))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _age(self, agent: int, url: str) -> None:
        self._recent -= Counter([agent, url])


def _message(approval: Approval, node: str, skipped: int) -> dict[str, object]:
    facts = {name: value for name, value in vars(approval).items() if name not in _LEFT_OUT}
    text = (
        f"{_code(approval.agent)} on {_code(node)} waits for approval:\n"
        f"{_code(approval.operation)}\n"
        f"Rule {_code(approval.rule)}. Answer with `ebpf-agent approve {approval.id}`"
        f" or `ebpf-agent reject {approval.id}`."
    )
    if skipped:
        text += f"\nRequests that were not announced: {skipped}. See `ebpf-agent approvals`."
    return {"text": text, "node": node, **facts, "skipped": skipped}


def _code(text: str) -> str:
    """A span of code in a chat's markup, in which an agent can make no link and call nobody."""
    cut = "" if len(text) <= MAX_TEXT else " (cut short; see `ebpf-agent approvals`)"
    inert = html.escape(printable(text[:MAX_TEXT]).replace("`", "\\x60"), quote=False)
    return f"`{inert}`{cut}"


async def _send(url: str, config: Decider, message: dict[str, object]) -> None:
    for pause in (*RETRY_PAUSES, None):
        try:
            await _post(url, config, message)
            return
        except Error as error:
            if pause is None or not isinstance(error, TransientError):
                log.warning("the webhook was not told of request %s: %s", message["id"], error)
                return
            await asyncio.sleep(pause)


async def _post(url: str, config: Decider, message: dict[str, object]) -> None:
    """No error quotes the URL, whose path is often the webhook's secret."""
    options = await asyncio.to_thread(_prepare, config)
    try:
        async with (
            asyncio.timeout(TIMEOUT),
            aiohttp.ClientSession() as session,
            session.post(url, json=message, allow_redirects=False, **options) as response,
        ):
            status = response.status
    except aiohttp.ClientConnectorError as error:
        raise TransientError(str(error)) from None  # It names only the host and port.
    except TimeoutError:
        raise Error(f"it did not reply within {TIMEOUT}s") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise Error(f"the call failed with {type(error).__name__}") from None
    if status >= 300:
        kind = TransientError if status >= 500 or status == 429 else Error
        raise kind(f"it replied with status {status}")


def _prepare(config: Decider) -> dict[str, Any]:
    """Does all that would stall the event loop, and returns the options of the request."""
    import_module("aiohttp")
    return {
        "headers": files.Token(config.token_file).headers(),
        "ssl": files.tls_context(config.tls) if config.tls else True,
        "server_hostname": config.tls.server_name if config.tls else None,
    }
