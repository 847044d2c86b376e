"""Asks the gateway about an operation."""

import asyncio
import secrets

import grpc

from ebpf_agent.assembly import methods
from ebpf_agent.assembly.methods import FAULTS
from ebpf_agent.assembly.node import Node
from ebpf_agent.assembly.session import Session, SessionEndedError
from ebpf_agent.assembly.translation import to_check
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.errors import Error
from ebpf_agent.policy.decider_schema import Decider
from ebpf_agent.proto import assembly_pb2 as pb

APPROVER = "Agent Assembly"  # which does not say who decided

_STALE_TOKEN_RULE = "a2a_identity_verification"
# A node that the gateway has forgotten is judged as a stranger, without its team's policy.
_STRANGER = pb.CheckActionResponse.UNATTRIBUTED, pb.CheckActionResponse.ASSERTED


async def ask(node: Node, config: Decider, question: Question) -> Answer:
    request, deadline = to_check(question), None
    for _ in range(config.retries + 1):
        session, reply = await _check(node, config, request)
        if reply.decision != pb.PENDING or not reply.approval_id:
            return _answer(node, reply)
        approval = node.without_tokens(reply.approval_id)
        deadline = deadline or asyncio.get_running_loop().time() + config.approval_timeout
        try:
            async with asyncio.timeout_at(deadline):
                approved = await _approved(node, session, reply.approval_id)
        except SessionEndedError:
            continue  # The approval was lost in a restart, so ask for another.
        except TimeoutError:
            raise DeciderError(
                f"nobody decided its approval {approval} within {config.approval_timeout:g}s"
            ) from None
        reason = f"{'Approved' if approved else 'Rejected'} at the gateway."
        return Answer(approved, reason, approval, APPROVER)
    raise SessionEndedError


async def _approved(node: Node, session: Session, approval: str) -> bool:
    while True:
        try:
            return await session.approved(approval)
        except SessionEndedError:
            session = await node.session()
            if not await session.knows(approval):
                raise


def _answer(node: Node, reply: pb.CheckActionResponse) -> Answer:
    reason = node.without_tokens(reply.reason or reply.policy_rule)
    if reply.decision == pb.REDACT:
        return Answer(False, f"The gateway wants this redacted, which can't be done: {reason}.")
    if reply.decision not in (pb.ALLOW, pb.DENY):
        raise DeciderError("the gateway's reply holds no decision")
    approval = node.without_tokens(reply.approval_id)
    return Answer(reply.decision == pb.ALLOW, reason, approval, APPROVER if approval else "")


async def _check(
    node: Node, config: Decider, request: pb.CheckActionRequest
) -> tuple[Session, pb.CheckActionResponse]:
    retries, renewals = config.retries, 1
    try:
        async with asyncio.timeout(config.timeout):
            while True:
                session = await node.session()
                try:
                    return session, await _send(session, request)
                except (*FAULTS, Error) as fault:
                    if session.ended.is_set() and renewals:
                        renewals -= 1
                    elif methods.code_of(fault) is grpc.StatusCode.UNAVAILABLE and retries:
                        retries -= 1
                        await asyncio.sleep(0.05)
                    else:
                        raise DeciderError(node.describe(fault)) from None
    except TimeoutError:
        late = f"{config.address} timed out after {config.timeout:g}s"
        raise DeciderError(node.obstacle() or late) from None


async def _send(session: Session, request: pb.CheckActionRequest) -> pb.CheckActionResponse:
    if session.suspended:  # and yet it would go on saying ALLOW
        raise DeciderError("the gateway has suspended this node")
    request.agent_id.CopyFrom(session.id)
    request.credential_token = session.token
    request.span_id = secrets.token_hex(8)
    reply = await session.call(methods.CHECK, request, timeout=None, wait_for_ready=True)
    if reply.policy_rule == _STALE_TOKEN_RULE or reply.agent_identity_assurance in _STRANGER:
        session.ended.set()
        raise SessionEndedError
    return reply
