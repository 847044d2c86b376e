"""Requests for approval, from the first question to their end."""

import asyncio
import functools
import grp
import os
import pwd
import time
from dataclasses import replace

import pytest

from ebpf_agent.deciders import approvals
from ebpf_agent.deciders.approvals_people import Person
from ebpf_agent.deciders.question import DeciderError
from ebpf_agent.errors import Error, ForbiddenError, InputError, NotFoundError
from tests.people import ALICE, BOB, ROOT, SECRET, Desk, human, settle


def at_desk(test):
    """Runs a coroutine that takes a `Desk`, and then its own parameters."""

    @functools.wraps(test)
    def run(desk, **parameters):
        asyncio.run(asyncio.wait_for(test(desk, **parameters), 60))

    return run


@pytest.fixture
def desk(monkeypatch):
    monkeypatch.setattr(approvals, "SEARCH_TIME", 0)
    return Desk()


@at_desk
async def test_an_approval_is_for_one_use(desk):
    first = await desk.ask()
    [request] = desk.listed()
    assert (request.state, request.held, request.expires) == ("waiting", 1, None)
    desk.approvals.approve(request.id, ALICE)
    answer = await first
    assert (answer.allowed, answer.approval, answer.approver) == (True, request.id, "alice")
    assert not answer.lifetime and not desk.listed()
    assert not (await desk.ask()).done()
    assert desk.steps() == [("waiting", None), ("approved", "alice"), ("waiting", None)]


@at_desk
async def test_equal_questions_share_a_request_and_a_yes_releases_the_first(desk):
    held = [await desk.ask() for _ in range(3)]
    [request] = desk.listed()
    assert request.held == 3
    desk.approvals.approve(request.id, ROOT)
    await settle()
    assert [each.done() for each in held] == [True, False, False]
    [rest] = desk.listed()
    assert rest.id != request.id and rest.held == 2
    desk.approvals.reject(rest.id, ROOT, f" Use staging, with {SECRET}\n")
    reasons = [answer.reason for answer in await asyncio.gather(*held[1:]) if not answer.allowed]
    assert reasons == ["Rejected by root: Use staging, with [REDACTED]"] * 2
    assert not desk.listed()


@pytest.mark.parametrize("verb", ["approve", "reject"])
@pytest.mark.parametrize("ending", ["timeout", "cancel", "cancel as it is answered"])
@at_desk
async def test_a_late_answer_serves_one_retry(desk, verb, ending):
    first = await desk.ask(human(timeout="20ms" if ending == "timeout" else "1m"))
    [request] = desk.listed()
    if ending == "timeout":
        with pytest.raises(DeciderError, match=f"nobody answered request {request.id}"):
            await first
    first.cancel()
    if ending == "cancel":
        await settle()
        assert [each.held for each in desk.listed()] == [0]
    getattr(desk.approvals, verb)(request.id, ROOT)
    await settle()
    answer = (await desk.ask()).result()
    assert (answer.allowed, answer.approval) == (verb == "approve", request.id)
    assert not (await desk.ask()).done()


@pytest.mark.parametrize("op", ["exec", "read"])
@at_desk
async def test_a_search_of_path_is_refused_without_asking_twice(desk, monkeypatch, op):
    monkeypatch.setattr(approvals, "SEARCH_TIME", 60)
    held = await desk.ask(op=op)
    desk.approvals.reject(desk.listed()[0].id, ROOT)
    no, again = await held, await desk.ask(op=op)
    assert (again.done() and again.result()) == (no if op == "exec" else False)


@at_desk
async def test_a_search_of_path_times_out_once_and_yields_to_an_approval(desk, monkeypatch):
    monkeypatch.setattr(approvals, "SEARCH_TIME", 60)
    for timeout in "1ms", "1h":
        with pytest.raises(DeciderError, match="nobody answered"):
            await (await desk.ask(human(timeout=timeout)))
    desk.approvals.approve(desk.listed()[0].id, ROOT)
    assert (await desk.ask()).result().allowed


@at_desk
async def test_a_retry_joins_the_request_and_keeps_it_alive(desk, monkeypatch):
    monkeypatch.setattr(approvals, "UNANSWERED_LIFE", 1)
    await desk.abandon()
    [request] = desk.listed()
    retry = await desk.ask()
    await asyncio.sleep(1.05)
    desk.approvals.approve(request.id, ROOT)
    assert (await retry).allowed
    assert desk.steps() == [("waiting", None), ("waiting", None), ("approved", "root")]


@pytest.mark.parametrize("life", ["UNANSWERED_LIFE", "UNUSED_LIFE"])
@at_desk
async def test_what_nobody_comes_back_for_expires(desk, monkeypatch, life):
    monkeypatch.setattr(approvals, life, 0.01)
    await desk.abandon()
    if life == "UNUSED_LIFE":
        desk.approvals.approve(desk.listed()[0].id, ROOT)
    await asyncio.sleep(0.03)
    assert not desk.listed() and desk.steps()[-1] == ("expired", None)


@pytest.mark.parametrize(
    "change",
    [
        {"instance": "i2"},
        {"rule": "other"},
        {"cwd": "/srv"},
        {"target": "/tmp/git"},
        {"marks": ("customer-data",)},
        {"args": ("git", "push", SECRET + "x")},  # which redacts to the same
    ],
)
@at_desk
async def test_an_approval_serves_nothing_else(desk, change):
    await desk.abandon()
    desk.approvals.approve(desk.listed()[0].id, ROOT, 60)
    assert not (await desk.ask(**change)).done()
    assert (await desk.ask(reason="In other words.")).result().allowed


@pytest.mark.parametrize("ending", ["revoke", "time", "sleep", "dismiss", "policy"])
@at_desk
async def test_a_grant_serves_all_until_it_ends(desk, ending, monkeypatch):
    held = [await desk.ask() for _ in range(2)]
    [request] = desk.listed()
    desk.approvals.approve(request.id, ALICE, 0.5 if ending == "time" else 60)
    assert all(answer.allowed for answer in await asyncio.gather(*held, await desk.ask()))
    desk.approvals.dismiss([desk.instances[2]])
    [grant] = desk.listed()
    assert (grant.state, grant.approver, grant.reusable) == ("approved", "alice", True)
    match ending:
        case "revoke":
            desk.approvals.revoke(request.id, ROOT)
        case "time":
            await asyncio.sleep(0.51)
        case "sleep":  # of the host, which only the wall clock sees
            monkeypatch.setattr(time, "time_ns", lambda: grant.expires)
        case "dismiss":
            desk.approvals.dismiss([desk.instances[1]])
        case "policy":
            desk.approvals.policy_changed()
    assert not (await desk.ask()).done()
    assert desk.steps()[2] == (("revoked", "root") if ending == "revoke" else ("expired", None))


@at_desk
async def test_a_yes_that_is_revoked_at_once_releases_nothing(desk):
    held = await desk.ask()
    [request] = desk.listed()
    desk.approvals.approve(request.id, ROOT)
    desk.approvals.revoke(request.id, ROOT)
    await settle()
    assert not held.done()


@at_desk
async def test_no_operation_is_left_hanging(desk):
    for cause, end in {
        "the agent has ended": lambda: desk.approvals.dismiss([desk.instances[1]]),
        "the policy has changed": desk.approvals.policy_changed,
        "the daemon is stopping": lambda: asyncio.create_task(desk.approvals.close()),
    }.items():
        held = await desk.ask()
        end()
        with pytest.raises(DeciderError, match=cause):
            await held
    with pytest.raises(DeciderError, match="stopping"):
        await (await desk.ask())


@at_desk
async def test_secrets_are_neither_shown_nor_recorded(desk):
    await desk.ask()
    [request] = desk.listed()
    assert request.operation == "exec /usr/bin/git push '[REDACTED]'"
    assert desk.notes[0]["more"]["args"] == ["git", "push", "[REDACTED]"]
    assert SECRET not in repr([request, desk.notes])


@pytest.mark.parametrize(
    ("approvers", "deciders"),
    [
        ({"owner": True}, [ROOT, ALICE]),
        ({"owner": False}, [ROOT]),
        ({"users": "bob"}, [ROOT, BOB]),
        ({"users": str(BOB.uid)}, [ROOT, BOB]),
        ({"groups": ["wheel", "ops"], "owner": True}, [ROOT, ALICE, BOB]),
        ({"groups": "bob", "users": "ops"}, [ROOT]),
    ],
)
@at_desk
async def test_who_sees_and_who_decides(desk, approvers, deciders):
    for person in ROOT, ALICE, BOB:
        held = await desk.ask(human(approvers=approvers), op="read")
        [request] = desk.listed()
        seen = [each.may_decide for each in desk.approvals.listed(person)]
        if person in deciders:
            assert seen == [True]
            desk.approvals.approve(request.id, person)
            assert (await held).approver == person.name
            continue
        assert seen == ([False] if person == ALICE else [])
        for verb in desk.approvals.approve, desk.approvals.reject, desk.approvals.revoke:
            with pytest.raises(ForbiddenError if person == ALICE else NotFoundError):
                verb(request.id, person)
        desk.approvals.reject(request.id, ROOT)
        await held


def test_people_come_from_the_user_database():
    user = pwd.getpwuid(os.getuid())
    person = Person.look_up(user.pw_uid)
    assert person.name == user.pw_name
    assert {str(user.pw_gid), grp.getgrgid(user.pw_gid).gr_name} <= person.groups
    assert Person.look_up(2**31 - 7) == Person(2**31 - 7, "2147483641")


@at_desk
async def test_mistakes_change_nothing(desk):
    await desk.abandon()
    [request] = desk.listed()
    for seconds in 0, -1, float("nan"), float("inf"), 31 * 86400:
        with pytest.raises(InputError, match="at most 30d"):
            desk.approvals.approve(request.id, ROOT, seconds)
    with pytest.raises(InputError, match="at most 1024"):
        desk.approvals.reject(request.id, ROOT, "x" * 1025)
    with pytest.raises(Error, match="no answer to revoke"):
        desk.approvals.revoke(request.id, ROOT)
    desk.approvals.reject(request.id, ALICE)
    with pytest.raises(Error, match="already rejected by alice"):
        desk.approvals.approve(request.id, ROOT)
    assert desk.steps() == [("waiting", None), ("rejected", "alice")]


@at_desk
async def test_an_agent_and_its_sub_agents_share_a_limit(desk, monkeypatch):
    monkeypatch.setattr(approvals, "MAX_PER_AGENT", 2)
    desk.instances[3] = desk.instance(3, under=1)
    await desk.ask(target="/held")
    await desk.abandon(target="/abandoned")
    await desk.ask(target="/sub", instance="i3")
    with pytest.raises(DeciderError, match="this agent has 2 requests"):
        await (await desk.ask(target="/refused"))
    await desk.ask(target="/other", instance="i2")
    assert [each.target for each in desk.listed()] == ["/held", "/sub", "/other"]


@at_desk
async def test_noisy_agents_cannot_keep_out_a_quiet_one(desk, monkeypatch):
    monkeypatch.setattr(approvals, "MAX_UNANSWERED", 3)
    noise = [await desk.ask(target=f"/{n}") for n in range(4)]
    await desk.ask(target="/quiet", instance="i2")
    assert [each.done() and bool(each.exception()) for each in noise] == [True, False, False, True]
    assert [each.target for each in desk.listed()] == ["/1", "/2", "/quiet"]


@at_desk
async def test_200_at_once_are_all_answered(desk):
    questions = [replace(desk.question, target=f"/{n}") for n in range(200)]
    answers = asyncio.gather(*(desk.approvals.ask(each, human()) for each in questions))
    await settle()
    for request in desk.listed():
        desk.approvals.approve(request.id, ROOT)
    assert len({answer.approval for answer in await answers if answer.allowed}) == 200
