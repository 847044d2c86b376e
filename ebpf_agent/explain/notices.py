"""What `run` says while its agent works, and how much of it."""

from ebpf_agent.explain.wording import Event, deed, is_refusal, is_wait, outcome, shorten

BURST = 10  # lines, after which there is one a second
_ROOM = 200  # characters of a target or of a reason
_REMEMBERED = 1000


class Notices:
    def __init__(self, instance: str) -> None:
        self._instance = instance
        self._said: dict[str, None] = {}
        self._allowance, self._last = float(BURST), 0.0
        self._unsaid = 0
        self._latest: str | None = None  # the last refusal, if the limit held it back

    def line(self, event: Event, now: float) -> str | None:
        """`now` is in seconds. A wait for a person is always announced."""
        if is_wait(event):
            approval = event["approval"]
            return (
                f"{event['agent']} waits for approval {approval} to {deed(event, _ROOM)}; "
                f"to allow it, run `ebpf-agent approve {approval}`"
            )
        if not is_refusal(event):
            return None
        self._allowance = min(self._allowance + now - self._last, BURST)
        self._last = now
        reason = shorten(": ".join(filter(None, (event["rule"], event["reason"]))), 2 * _ROOM)
        text = f"{outcome(event)} {deed(event, _ROOM)} for {event['agent']}: {reason}"
        line = f"{text} (ebpf-agent why {event['id']})"
        self._unsaid += event["count"]
        if text in self._said:
            return None
        if self._allowance < 1:
            self._latest = line
            return None
        self._allowance -= 1
        self._unsaid -= 1
        self._latest = None
        self._said[text] = None
        if len(self._said) > _REMEMBERED:
            del self._said[next(iter(self._said))]
        return line

    def closing(self) -> list[str]:
        """The last refusal is often why the command ended, so it is said whatever the limit."""
        lines = [self._latest] if self._latest else []
        if unsaid := self._unsaid - len(lines):
            lines.append(
                f"{unsaid} more {'refusal was' if unsaid == 1 else 'refusals were'} not shown; "
                f"see `ebpf-agent events --agent {self._instance} --verdict deny --verdict kill`"
            )
        return lines
