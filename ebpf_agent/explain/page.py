"""Fills in the report's template."""

import base64
import hashlib
from datetime import UTC, datetime

import jinja2
from markupsafe import Markup

from ebpf_agent.explain import layout
from ebpf_agent.explain.summary import Summary
from ebpf_agent.explain.wording import outcome, shorten
from ebpf_agent.text import count, printable


def render(summary: Summary) -> str:
    """The summary must hold an event."""
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_harmless,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "number": "{:,}".format,
        "counted": count,
        "duration": _duration,
        "outcome": outcome,
        "shorten": shorten,
    }
    style, script = (loader.get_source(environment, f"report.{kind}")[0] for kind in ("css", "js"))
    times = [row.time for row in summary.rows]
    start, span = min(times), max(times) - min(times)
    runs = list(summary.runs.values())
    return environment.get_template("report.html").render(
        style=Markup(style),
        script=Markup(script),
        style_hash=_hash(style),
        script_hash=_hash(script),
        summary=summary,
        first=runs[0].event,
        runs=runs,
        start=start,
        started=f"{datetime.fromtimestamp(start, UTC):%Y-%m-%d %H:%M:%S} UTC",
        span=span,
        slots=layout.SLOTS,
        lanes=layout.lanes(summary.rows, start, span),
        breaches=sorted(summary.breaches.values(), key=lambda each: each.tone != "refused"),
        tree=layout.branches(summary),
        directories=layout.directories(summary.files),
        peers=layout.ranked(summary.peers),
        events=_table(summary, start),
    )


def _harmless(value: object) -> object:
    """HTML's escapes leave control characters, direction marks and odd bytes as they are."""
    return printable(value) if type(value) is str else value


def _table(summary: Summary, start: float) -> dict[str, object]:
    """Every event, for the script. Most texts repeat, so a row holds their indices."""
    texts: dict[str, int] = {}
    rows = [
        [row.id, round((row.time - start) * 1000), row.pid, row.times]
        + [
            texts.setdefault(text, len(texts))
            for text in (row.agent, row.op, row.subject, row.outcome, row.tone, row.note)
        ]
        for row in summary.rows
    ]
    return {"texts": list(map(printable, texts)), "rows": rows}


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    for unit, size, below in ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172_800):
        if seconds < below:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds / 86_400:.1f} days"
