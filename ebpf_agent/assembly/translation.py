"""Our questions and events, in the gateway's terms."""

import ipaddress
import json
import re
import shlex
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any

from ebpf_agent.api.wire import valid_unicode
from ebpf_agent.deciders.question import DeciderError, Question
from ebpf_agent.proto import assembly_pb2 as pb

_MAX_FIELD = 1024  # characters of a reported event's field
_HOST_NAME = re.compile(r"[A-Za-z0-9_.-]+")
_ACTION_TYPES = {
    "exec": pb.PROCESS_EXEC,
    "read": pb.FILE_OPERATION,
    "write": pb.FILE_OPERATION,
    "connect": pb.NETWORK_CALL,
    "listen": pb.NETWORK_CALL,
}
_LABELS = "node", "agent", "instance", "pid", "uid", "program", "host", "verdict", "count"


def to_check(question: Question) -> pb.CheckActionRequest:
    """Still lacks the sender's ID and token."""
    target = valid_unicode(question.target)
    if question.op in ("read", "write"):
        file_op = pb.FileOp(operation=question.op, path=target)
        kind, context = pb.FILE_OPERATION, pb.ActionContext(file_op=file_op)
    elif question.op == "connect" and not target.startswith(("/", "@")):
        kind, context = pb.NETWORK_CALL, pb.ActionContext(network_call=_network_call(target))
    else:
        # The gateway denies every `process_exec`, and has no terms for the rest.
        kind, context = pb.TOOL_CALL, pb.ActionContext(tool_call=_tool_call(question))
    return pb.CheckActionRequest(
        trace_id=question.instance,
        action_type=kind,
        context=context,
        caller_agent_id=pb.AgentId(agent_id=valid_unicode(question.agent)),
    )


def _network_call(target: str) -> pb.NetworkCall:
    host, _, port = target.rpartition(":")
    try:
        # The gateway makes a URL of it, so it would take `allowed.example/x.other` as allowed.
        if not _HOST_NAME.fullmatch(host):
            host = str(ipaddress.IPv6Address(int(ipaddress.IPv6Address(host.strip("[]")))))
        return pb.NetworkCall(host=host, port=int(port), protocol="tcp")
    except ValueError:
        raise DeciderError("the destination is no host name or address") from None


def _tool_call(question: Question) -> pb.ToolCall:
    # No IDs: the gateway answers REDACT to whatever looks like an address or a key.
    args = {
        "target": valid_unicode(question.target),
        "name": valid_unicode(PurePosixPath(question.target).name),
        "args": [valid_unicode(arg) for arg in question.args],
        "command": valid_unicode(shlex.join(question.args)),
        "cwd": valid_unicode(question.cwd),
        "program": valid_unicode(question.program),
        "uid": question.uid,
        "identity": question.identity,
        "marks": list(question.marks),
        "rule": question.rule,
    }
    return pb.ToolCall(
        tool_name=f"os.{question.op}",
        tool_source="ebpf-agent",
        args_json=json.dumps(args, ensure_ascii=False).encode(),
    )


def to_audit_event(event: dict[str, Any], sender: pb.AgentId) -> pb.AuditEvent:
    """Takes a line of the log."""
    stopped = event["enforced"] and event["verdict"] != "flag"
    action = f"{event['op']} {event['target']}"
    verdict = event["verdict"] if event["enforced"] else f"would {event['verdict']}"
    labels = {key: event[key] for key in _LABELS if key in event}
    if event.get("args"):
        labels["command"] = shlex.join(event["args"])
    return pb.AuditEvent(
        event_id=_field(f"{event['node']}/{event['id']}"),
        agent_id=sender,
        occurred_at=pb.AuditEvent.Timestamp(
            unix_ms=int(datetime.fromisoformat(event["time"]).timestamp() * 1000)
        ),
        action_type=_ACTION_TYPES.get(event["op"], pb.ACTION_UNSPECIFIED),
        # An ALLOW would not be filed as a violation.
        decision=pb.DENY if stopped else pb.DECISION_UNSPECIFIED,
        trace_id=event["instance"],
        # The gateway stores this, but neither the violation nor the labels.
        span_id=_field(f"{event['agent']}: {verdict} [{event['rule']}] {action}"),
        violation=pb.AuditEvent.Violation(
            policy_rule=_field(event["rule"]),
            blocked_action=_field(action),
            reason=_field(event["reason"]),
        ),
        labels={key: _field(str(value)) for key, value in labels.items()},
        dry_run=not event["enforced"],
    )


def _field(text: str) -> str:
    return valid_unicode(text)[:_MAX_FIELD]
