"""Draws one frame of `top`, as lines that fit a given size."""

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from ebpf_agent.api.backend import AgentInfo
from ebpf_agent.cli.agents import lineage_tree
from ebpf_agent.cli.approvals import span
from ebpf_agent.cli.top.monitor import Line, Rates, Snapshot
from ebpf_agent.cli.top.table import Column, cell, table
from ebpf_agent.deciders.approvals_view import Approval

_PRINTED_WIDTH, _PRINTED_VIOLATIONS = 160, 20
_ROOMY = 20  # lines, from which sections are set apart and keys are explained
_BARS = "▁▂▃▄▅▆▇█"
_VERDICT_STYLES = {"flag": "yellow", "deny": "red", "kill": "bold magenta"}

_AGENTS = (
    Column("AGENT", 0, least=22),
    Column("INSTANCE", 5),
    Column("PROFILE", 4, least=10),
    Column("USER", 7, least=8),
    Column("AGE", 6, right=True),
    Column("PROCS", 8, right=True),
    Column("EVENTS/S", 1, right=True),
    Column("VIOLATIONS", 3, right=True),
    Column("STATE", 2, least=11),
)
_APPROVALS = (
    Column("ID", 0),
    Column("AGE", 3, right=True),
    Column("HELD", 4, right=True),
    Column("AGENT", 1, least=18),
    Column("OPERATION", 0, least=60),
    Column("RULE", 2, least=14),
)
_VIOLATIONS = (
    Column("TIME", 3),
    Column("VERDICT", 0),
    Column("AGENT", 1, least=18),
    Column("OPERATION", 0, least=60),
    Column("TIMES", 4, right=True),
    Column("RULE", 2, least=14),
    Column("REASON", 5, least=24),
)


class Frame(NamedTuple):
    lines: list[Text]
    scroll: int = 0  # agents above the first that is shown
    page: int = 0  # agents shown


def printed(snapshot: Snapshot) -> list[Text]:
    """With every agent and request."""
    waiting = _waiting(snapshot)
    rows = len(snapshot.agents), len(waiting), _PRINTED_VIOLATIONS
    sections = _sections(snapshot, waiting, [max(n, 1) + 3 for n in rows], _PRINTED_WIDTH, 0, True)
    return _header(snapshot, _PRINTED_WIDTH, "") + sections.lines


def live(snapshot: Snapshot | None, trouble: str, width: int, height: int, scroll: int) -> Frame:
    """`trouble` says why the snapshot, if there is one, is stale."""
    roomy = height >= _ROOMY
    keys = Text.assemble(("q", "bold"), (" quit   ", "dim"), ("↑↓", "bold"), (" scroll", "dim"))
    footer = [keys] if roomy else []
    if snapshot:
        header, waiting = _header(snapshot, width, trouble), _waiting(snapshot)
        rows = len(snapshot.agents), len(waiting), sum(map(len, snapshot.violations))
        heights = _share(rows, height - len(header) - len(footer), 2 + roomy)
        body, scroll, page = _sections(snapshot, waiting, heights, width, scroll, roomy)
        for line in body if trouble else ():
            line.stylize("dim")
    else:
        header, body, page = [_badge(), _trouble(trouble) if trouble else Text()], [], 0
    lines = header + body
    lines = [*lines, *(Text() for _ in range(height - len(lines) - len(footer))), *footer][:height]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Frame(lines, scroll, page)


def _share(rows: Sequence[int], room: int, overhead: int) -> list[int]:
    """Each section's height. What waits for a person comes first, and the rest is dealt in turn."""
    agents, approvals, violations = range(3)
    heights = [0, 0, 0]
    for n in approvals, agents, violations:
        if (rows[n] or n != approvals) and (need := overhead + bool(rows[n])) <= room:
            heights[n], room = need, room - need
    while room > 0 and (cut := [n for n in range(3) if 0 < heights[n] < overhead + rows[n]][:room]):
        for n in cut:
            heights[n] += 1
        room -= len(cut)
    return heights


def _sections(
    snapshot: Snapshot,
    waiting: Sequence[Approval],
    heights: Sequence[int],
    width: int,
    scroll: int,
    roomy: bool,
) -> Frame:
    page, approvals, violations = (max(0, height - 2 - roomy) for height in heights)
    scroll = max(0, min(scroll, len(snapshot.agents) - page))
    sections = (
        _agents(snapshot, scroll, page, width),
        _approvals(waiting, approvals, width),
        _violations(snapshot.violations, violations, width),
    )
    shown = [lines for lines, height in zip(sections, heights, strict=True) if height]
    return Frame([line for lines in shown for line in [Text()] * roomy + lines], scroll, page)


def _header(snapshot: Snapshot, width: int, trouble: str) -> list[Text]:
    status = snapshot.status
    facts = [
        _badge() + cell(f" {status.node}", "bold"),
        cell("enforcing", "green") if status.enforcing else cell("NOT enforcing", "bold red"),
        cell(f"{status.events_lost:,} events lost" if status.events_lost else "", "bold red"),
        cell("the last reload failed" if status.policy_error else "", "bold red"),
        cell(f"sensor {status.sensor}", "dim"),
        cell(f"policy {status.policy}", "dim"),
    ]
    if trouble:
        return [facts[0], _trouble(trouble)]
    return [Text("   ").join(filter(None, facts)), _activity(snapshot.rates, width)]


def _badge() -> Text:
    return cell(" ebpf-agent ", "bold reverse cyan")


def _trouble(trouble: str) -> Text:
    return cell(f"Waiting: {trouble}", "bold yellow")


def _activity(rates: Rates, width: int) -> Text:
    total = ("~" if rates.estimated else "") + _number(sum(rates.by_op.values()))
    line = Text.assemble((total, "bold"), " events/s")
    figures = [("violations", rates.violations, "bold red" if rates.violations else "")]
    figures += [(op, rates.by_op.get(op, 0), "") for op in ("exec", "read", "write", "connect")]
    for name, rate, style in figures:
        if (
            len(figure := Text.assemble((f"   {name} ", "dim"), (_number(rate), style))) + len(line)
            <= width
        ):
            line += figure
    if (room := min(width - len(line) - 3, 60)) >= 8 and len(rates.history) > 1:
        recent = rates.history[-room:]
        peak = max(recent) or 1
        bars = "".join(_BARS[round(rate / peak * (len(_BARS) - 1))] for rate in recent)
        line += cell(bars.rjust(width - len(line)), "cyan")
    return line


def _title(name: str, remark: str, width: int, style: str = "bold") -> Text:
    title = Text.assemble((name, style), (f" {remark} " if remark else " ", "dim"))
    return title.append("─" * (width - len(title)), "bright_black")


def _agents(snapshot: Snapshot, scroll: int, page: int, width: int) -> list[Text]:
    if not (tree := list(lineage_tree(snapshot.agents))):
        return [_title("Agents", "", width), cell("None is running.", "dim")]
    remark = f"{len(tree):,}"
    if page < len(tree):
        tree = _busiest_first(tree, snapshot.rates)[scroll : scroll + page]
        remark = f"{scroll + 1:,} to {scroll + page:,} of {remark}, busiest first"
    held = {approval.instance for approval in snapshot.approvals if approval.held}
    rows = [_agent(branch, agent, snapshot, agent.instance in held) for branch, agent in tree]
    return [_title("Agents", remark, width), *table(_AGENTS, rows, width)]


def _busiest_first(tree: list[tuple[str, AgentInfo]], rates: Rates) -> list[tuple[str, AgentInfo]]:
    """Each root keeps its sub-agents below it."""
    families: list[list[tuple[str, AgentInfo]]] = []
    for branch, agent in tree:
        if not branch:
            families.append([])
        families[-1].append((branch, agent))
    families.sort(key=lambda rows: -sum(rates.by_instance.get(a.instance, 0) for _, a in rows))
    return [row for family in families for row in family]


def _agent(branch: str, agent: AgentInfo, snapshot: Snapshot, held: bool) -> list[Text]:
    rate = snapshot.rates.by_instance.get(agent.instance, 0)
    violations = snapshot.violation_counts.get(agent.instance, 0)
    name = agent.name or (agent.id.removeprefix(f"{agent.parent}/") if branch else agent.id)
    states = [
        cell("quarantined" if agent.quarantined else "", "red"),
        cell("frozen" if agent.frozen else "", "blue"),
        cell("waiting" if held else "", "bold yellow"),
        cell("" if agent.state == "registered" else agent.state, "magenta"),
    ]
    state = Text(", ").join(filter(None, states)) or cell("running", "green")
    return [
        cell(branch, "dim") + cell(name, "cyan" if branch else "bold cyan"),
        cell(agent.instance, "dim"),
        cell(agent.profile),
        cell(agent.user),
        _age(agent.started),
        cell(str(len(agent.pids))),
        cell(_number(rate), "bold" if rate else "dim"),
        cell(_number(violations), "red" if violations else "dim"),
        state + cell(f" [{', '.join(agent.marks)}]" if agent.marks else "", "dim"),
    ]


def _waiting(snapshot: Snapshot) -> list[Approval]:
    waiting = (approval for approval in snapshot.approvals if approval.state == "waiting")
    return sorted(waiting, key=lambda approval: not approval.held)


def _approvals(waiting: Sequence[Approval], room: int, width: int) -> list[Text]:
    if not waiting:
        return [_title("Waiting for approval", "", width), cell("Nothing waits.", "dim")]
    turns = Counter[str]()

    def turn(approval: Approval) -> int:
        turns[approval.instance] += 1
        return turns[approval.instance]

    # Each agent's first before any one's second.
    chosen = {approval.id for approval in sorted(waiting, key=turn)[:room]}
    rows = [
        [
            cell(approval.id, "bold yellow"),
            _age(approval.asked),
            cell(str(approval.held), "" if approval.held else "dim"),
            cell(approval.agent, "cyan"),
            _operation(approval.op, approval.target, approval.args),
            cell(approval.rule),
        ]
        for approval in waiting
        if approval.id in chosen
    ]
    number = f"{len(waiting):,}" if len(rows) == len(waiting) else f"{room} of {len(waiting):,}"
    remark = f"{number}; `ebpf-agent approvals` has them in full"
    title = _title("Waiting for approval", remark, width, "bold yellow")
    return [title, *table(_APPROVALS, rows, width)]


def _violations(by_agent: Sequence[Sequence[Line]], room: int, width: int) -> list[Text]:
    title = _title("Latest violations", "", width)
    if not by_agent:
        return [title, cell("None in the last hour.", "dim")]
    # Each agent's latest before any one's last but one.
    ranked = [(turn, line) for lines in by_agent for turn, line in enumerate(lines[:room])]
    ranked.sort(key=lambda entry: (entry[0], -entry[1].id))
    chosen = sorted((line for _, line in ranked[:room]), key=lambda line: -line.id)
    return [title, *table(_VIOLATIONS, [_violation(line) for line in chosen], width)]


def _violation(line: Line) -> list[Text]:
    verdict = line.verdict if line.enforced else f"({line.verdict})"
    host = f" ({line.host})" if line.host and not line.target.startswith(line.host) else ""
    return [
        cell(f"{line.moment.astimezone():%H:%M:%S}", "dim"),
        cell(verdict, _VERDICT_STYLES[line.verdict] if line.enforced else "dim"),
        cell(line.agent or "-", "cyan"),
        _operation(line.op, line.target, line.args) + cell(host),
        cell(_number(line.count) if line.count > 1 else ""),
        cell(line.rule),
        cell(line.reason, "dim"),
    ]


def _operation(op: str, target: str, args: Sequence[str]) -> Text:
    return cell(f"{op} ", "dim") + cell(shlex.join([target, *args[1:100]]) if target else "")


def _age(since: int) -> Text:
    return cell(span(time.time_ns() - since))


def _number(value: float) -> str:
    for unit, size in ("M", 1e6), ("k", 1e3):
        if value >= 10 * size:
            return f"{value / size:,.0f}{unit}"
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}".removesuffix(".0")
