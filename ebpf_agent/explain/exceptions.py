"""Works out the edits to a policy that would let one operation through."""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import count
from typing import Any, NamedTuple

import yaml
from msgspec.structs import replace

from ebpf_agent import abi
from ebpf_agent.abi import Action
from ebpf_agent.audit.redact import REDACTED
from ebpf_agent.errors import InputError
from ebpf_agent.explain.commands import invoked_path
from ebpf_agent.explain.wording import Event
from ebpf_agent.policy import hosts, protection, walker
from ebpf_agent.policy.compiler import Compiled
from ebpf_agent.policy.model import Policy, RuleInfo

_MAX_ARGS = 16
_FIXED = {
    "quarantine": "No rule can lift a quarantine. Root ends it with `ebpf-agent release`.",
    "unresolved": "No rule can admit what the kernel can't name or read in full.",
    "default.raw-socket": "No rule can admit a raw socket to a profile that restricts its peers.",
}
_PROTECTED = "Self-protection binds every agent, and no policy can lift it."


class Edit(NamedTuple):
    """Puts `yaml`, which is one key and its value or one rule, where `instruction` says."""

    instruction: str
    yaml: str
    profile: str
    kind: str  # rule, without, or profile


class NoExceptionError(Exception):
    """Its text says why."""


def check_possible(event: Event) -> None:
    """What can be ruled out without the policy."""
    if event.get("profile") == protection.NAME:
        raise NoExceptionError(_PROTECTED)
    if event["rule"] in _FIXED:
        raise NoExceptionError(_FIXED[event["rule"]])


def edits(event: Event, layers: Sequence[Any], policy: Policy, compiled: Compiled) -> list[Edit]:
    """`layers` are those of the instance's `start` and `bind` events."""
    allowed: dict[str, None] = {}  # the profiles in which the rules are written
    dropped: dict[str, list[str]] = {}  # built-in rules, by the profile that must do without them
    for profile, rule in _all_obstacles(event, layers, policy, compiled):
        if rule.profile == protection.NAME:
            raise NoExceptionError(_PROTECTED)
        if rule.file == policy.file:
            allowed[rule.profile] = None
        else:
            dropped.setdefault(profile, []).append(rule.id)
    return [
        *(_allow(event, profile, policy) for profile in allowed),
        *(_drop(profile, ids, policy) for profile, ids in dropped.items()),
    ]


def _all_obstacles(
    event: Event, layers: Sequence[Any], policy: Policy, compiled: Compiled
) -> list[tuple[str, RuleInfo]]:
    """Each with the profile through which it binds the agent."""
    rules = policy.layers[event["profile"]].rules if event.get("profile") in policy.layers else ()
    event = event | {"marks": [m for r in rules if _is_own(event, r.info) for m in r.when_marked]}
    # The walker trusts any program that a rule excepts, and the kernel may not have.
    for attempt in event, event | {"program": None}:
        found = [
            (layer["profile"], rule)
            for layer in layers
            for rule in _obstacles(attempt, layer["profile"], layer["workspace"], compiled)
        ]
        if event["policy"] != policy.digest and not found:
            raise NoExceptionError("The policy has changed since, and no longer forbids this.")
        if event["policy"] != policy.digest or any(_is_own(event, rule) for _, rule in found):
            return found
    raise NoExceptionError(
        "The rule holds through another name of this file, so allowing this name would change "
        "nothing. Change the rule itself."
    )


def _is_own(event: Event, rule: RuleInfo) -> bool:
    return (rule.id, rule.profile) == (event["rule"], event.get("profile"))


def _obstacles(
    event: Event, name: str, workspace: str | None, compiled: Compiled
) -> Iterator[RuleInfo]:
    """The event's rule, and each refusal that would take its place. A verdict names only one."""
    if name not in compiled.profiles:
        return
    profile = copy(compiled.profiles[name])
    left = replace(compiled, profiles={name: profile})
    while (verdict := _judge(event, name, workspace, left)).action != Action.ALLOW and verdict.rule:
        rule = verdict.rule
        if _is_own(event, rule) or verdict.refused:
            yield rule
        number = compiled.rules.index(rule)
        profile.layer_of[number] = 0
        for defaults in profile.defaults:
            defaults[:] = [abi.NO_RULE if each == number else each for each in defaults]


def _judge(event: Event, profile: str, workspace: str | None, compiled: Compiled) -> walker.Verdict:
    target, args = event["target"], event.get("args") or ()
    try:
        return walker.check(
            compiled,
            profile,
            "lookup" if event.get("host") == target else event["op"],
            target,
            args[1:],
            program=event["program"],
            workspace=workspace,
            invoked=invoked_path(target, args, event.get("cwd", "")) if args else None,
            host=event.get("host"),
            marks=event["marks"],
        )
    except InputError:
        raise NoExceptionError("No rule can name this target.") from None


def _allow(event: Event, profile: str, policy: Policy) -> Edit:
    """The first match wins within a layer, so the exception goes before all its rules."""
    rules = policy.layers[profile].rules
    taken = {rule.info.id for rule in rules}
    rule_id = _unused(f"allow-{event['id']}", taken)
    text = f"- id: {rule_id}\n  {_condition(event)}\n  action: allow\n"
    if rules:
        where = f"as the first rule of the profile {profile}, above line {rules[0].info.line}"
    else:
        where = f"in the profile {profile}, which has no rules yet"
        text = "rules:\n" + "".join(f"  {line}\n" for line in text.splitlines())
    return Edit(f"In {policy.file}, add this {where}:", text, profile, "rule")


def _drop(profile: str, ids: list[str], policy: Policy) -> Edit:
    """The strictest layer wins, so no allow undoes a built-in rule."""
    warning = f"This lifts all of {' and '.join(dict.fromkeys(ids))}, which is built in."
    file = policy.file or "a file that you give to `ebpf-agent daemon --policy`"
    layers = policy.profiles[profile].layers
    held = frozenset[str]().union(*layers.values())
    gone = [
        rule.info.id
        for name in layers.keys() - {protection.NAME}
        for rule in policy.layers[name].rules
        if rule.info.id not in held
    ]
    without = f"without: [{', '.join(map(_quoted, sorted({*gone, *ids})))}]\n"
    if all(rule.info.file == policy.file for rule in policy.layers[profile].rules):
        where = "in place of any `without` that it has" if gone else "beside its `extends`"
        instruction = f"In {file}, add this to the profile {profile}, {where}:"
        return Edit(f"{warning} {instruction}", without, profile, "without")
    name = _unused(f"{profile}-relaxed", set(policy.profiles))
    text = f"{name}:\n  extends: {profile}\n  {without}"
    if not policy.file:
        text = "version: 1\nprofiles:\n" + "".join(f"  {line}\n" for line in text.splitlines())
    instruction = (
        f"In {file}, add this{' under `profiles`' if policy.file else ''}, and then start the "
        f"agent with `--profile {name}` in place of {profile}:"
    )
    return Edit(f"{warning} {instruction}", text, name, "profile")


def _condition(event: Event) -> str:
    op, target = event["op"], event["target"]
    if op == "exec":
        args = [arg for arg in event.get("args", ())[1:] if arg and _is_literal(arg)][:_MAX_ARGS]
        narrowed = f", args: [{', '.join(map(_quoted, args))}]" if args else ""
        return f"exec: {{program: {_exact(target)}{narrowed}}}"
    if op in ("read", "write"):
        return f"file: {{path: {_exact(target)}, access: {op}}}"
    if target.startswith(("/", "@")):
        return f"{op}: {{socket: {_exact(target)}}}"
    address, _, port = target.rpartition(":")
    if not (host := event.get("host")):
        return f"{op}: {{address: {_quoted(address.strip('[]'))}, port: {port}}}"
    try:
        name = _exact(hosts.parse_glob(host))
    except ValueError:
        raise NoExceptionError("No rule can name this host.") from None
    return f"connect: {{host: {name}{'' if host == target else f', port: {port}'}}}"


def _exact(name: str) -> str:
    # With a wildcard in its place, an agent could choose a name that opens others to it.
    if not _is_literal(name) or "${" in name:
        raise NoExceptionError(
            "No pattern matches this name alone: it holds a wildcard, a variable, a redacted part "
            "or bytes that are not UTF-8. Rename it, or write the rule yourself."
        )
    return _quoted(name)


def _is_literal(text: str) -> bool:
    is_odd = any(each in "*?" or "\ud800" <= each <= "\udfff" for each in text)
    return not is_odd and REDACTED not in text and len(text.encode()) < abi.MAX_PATH


def _quoted(text: str) -> str:
    """One line of printable ASCII, whatever the text holds."""
    return yaml.safe_dump(text, default_style='"', width=math.inf).strip()


def _unused(name: str, taken: set[str]) -> str:
    names = (f"{name}-{number}" if number > 1 else name for number in count(1))
    return next(each for each in names if each not in taken)
