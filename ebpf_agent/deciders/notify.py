"""Tells a webhook of each new request. Nothing waits for that, or depends on it."""

import asyncio
import html
import logging
from collections import Counter
from typing import TYPE_CHECKING

from ebpf_agent.cli.output import printable
from ebpf_agent.deciders.approvals_view import Approval
from ebpf_agent.deciders.question import DeciderError

if TYPE_CHECKING:
    from ebpf_agent.policy.decider_schema import Decider

WINDOW = 60  # seconds
MAX_PER_AGENT = 10  # in any window
MAX_PER_WEBHOOK = 120  # likewise
TIMEOUT = 10  # seconds
MAX_TEXT = 1000  # characters of the operation in `text`

_LEFT_OUT = "held", "expires", "approver", "reusable", "may_decide"

log = logging.getLogger(__name__)


class Notifier:
    def __init__(self, node: str) -> None:
        self._node = node
        self._recent: Counter[int | str] = Counter()  # by agent, and by webhook
        self._skipped: Counter[str] = Counter()  # by webhook, since its last message
        self._tasks: set[asyncio.Task[None]] = set()

    def announce(self, approval: Approval, config: "Decider", agent: int) -> None:
        if not (url := config.notify):
            return
        if self._recent[agent] >= MAX_PER_AGENT or self._recent[url] >= MAX_PER_WEBHOOK:
            self._skipped[url] += 1
            return
        self._recent.update([agent, url])
        asyncio.get_running_loop().call_later(WINDOW, self._age, agent, url)
        message = _message(approval, self._node, self._skipped.pop(url, 0))
        task = asyncio.create_task(_send(config, message))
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


async def _send(config: "Decider", message: dict[str, object]) -> None:
    import aiohttp

    try:
        timeout = aiohttp.ClientTimeout(TIMEOUT)
        async with aiohttp.request(
            "POST", config.notify or "", json=message, allow_redirects=False, timeout=timeout
        ) as response:
            if response.status >= 300:
                raise DeciderError(f"status {response.status}")
    except (DeciderError, aiohttp.ClientError, TimeoutError) as error:
        # Not the URL, which is often the webhook's secret.
        log.warning(
            "the webhook was not told of request %s: %s", message["id"], type(error).__name__
        )
