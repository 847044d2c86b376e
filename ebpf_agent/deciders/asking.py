"""From the kernel's record of an operation to a question about it."""

from collections.abc import Sequence

from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.places import Place
from ebpf_agent.agents.processes import user_name
from ebpf_agent.audit.event import Event
from ebpf_agent.deciders.question import Answer, Question
from ebpf_agent.policy.model import RuleInfo

TOO_LONG = "The arguments were too long for the decider to see them all."


def question_about(
    event: Event, instance: Instance, rule: RuleInfo, marks: Sequence[str]
) -> Question:
    return Question(
        agent=instance.id,
        instance=instance.name,
        rule=rule.id,
        op=event.op,
        target=f"{event.host}:{event.target.rpartition(':')[2]}" if event.host else event.target,
        args=tuple(event.args or ()),
        cwd=event.cwd or "",
        program=event.program,
        user=user_name(event.uid),
        uid=event.uid,
        identity=instance.identity,
        lineage=instance.lineage,
        team=instance.team or "",
        marks=tuple(marks),
        pod=_pod(instance.place),
        owner=instance.owner,
        reason=rule.reason,
    )


def _pod(place: Place | None) -> dict[str, str] | None:
    if not (place and place.namespace and place.pod):
        return None
    container = {"container": place.container or "", "image": place.image or ""}
    return {"namespace": place.namespace, "name": place.pod, **container}


def reason_for_no(answer: Answer, rule: RuleInfo) -> str:
    return answer.reason or rule.reason or f"The decider {rule.decider} said no."


def credit(answer: Answer) -> dict[str, object] | None:
    """What a record says of who answered, if a person did."""
    return {"approval": answer.approval, "approver": answer.approver} if answer.approval else None
