"""Approvals with no daemon around them."""

import asyncio
from dataclasses import replace
from functools import partial

from ebpf_agent.agents.instance import Instance
from ebpf_agent.api import approvals, server
from ebpf_agent.deciders.approvals import Approvals
from ebpf_agent.deciders.approvals_people import Person
from ebpf_agent.deciders.question import Question
from ebpf_agent.policy.decider_schema import Decider

ROOT, ALICE = Person(0, "root"), Person(4001, "alice")
BOB = Person(4002, "bob", frozenset({"ops"}))
SECRET = "ghp_" + "a1B2" * 9


def human(**settings):
    return Decider.model_validate({"kind": "human", "timeout": "1m"} | settings)


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


class Desk:
    """Alice runs the instances i1 and i2."""

    question = Question(
        agent="lead@alice",
        instance="i1",
        rule="pushes",
        reason="A person checks each push.",
        op="exec",
        target="/usr/bin/git",
        args=("git", "push", SECRET),
        cwd="/home/alice/project",
        program="/usr/bin/bash",
        user="alice",
        uid=ALICE.uid,
        owner=ALICE.uid,
        lineage=("lead@alice",),
    )

    def __init__(self):
        self.instances = {number: self.instance(number) for number in (1, 2)}
        self.notes = []
        self.approvals = Approvals("n1", self.instances, self._note)

    @staticmethod
    def instance(number, under=None):
        return Instance(
            number=number,
            name=f"i{number}",
            identity="claimed",
            profile="baseline",
            team=None,
            owner=ALICE.uid,
            user="alice",
            view=0,
            workspace=None,
            started=0,
            deadline=None,
            lineage=("lead@alice",),
            ancestors=(f"i{under}",) if under else (),
            numbers=(under, number) if under else (number,),
            bindings=(),
        )

    def _note(self, op, instance, **fields):
        self.notes.append({"op": op, "instance": instance.name, **fields})

    async def ask(self, config=None, **changes):
        """The task of a held operation, once it has its answer or waits for one."""
        question = replace(self.question, **changes)
        task = asyncio.create_task(self.approvals.ask(question, config or human()))
        await settle()
        return task

    async def abandon(self, config=None, **changes):
        (await self.ask(config, **changes)).cancel()
        await settle()

    def listed(self):
        return self.approvals.listed(ROOT)

    def steps(self):
        return [(note["more"]["state"], note["more"].get("approver")) for note in self.notes]


def served_desk(request):
    """A desk behind the sockets of the fixture `daemon`, which it starts."""
    desk, serve = Desk(), server.serve
    services = [partial(approvals.add_service, desk.approvals)]
    patch = request.getfixturevalue("monkeypatch")
    patch.setattr(server, "serve", lambda backend, path, *_: serve(backend, path, services))
    desk.daemon = request.getfixturevalue("daemon")

    def hold(config=None, **changes):
        """The ID of a new request, and the future of its answer."""
        before = len(desk.notes)
        asking = desk.approvals.ask(replace(desk.question, **changes), config or human())
        answer = asyncio.run_coroutine_threadsafe(asking, desk.daemon.loop)
        request.getfixturevalue("eventually")(lambda: len(desk.notes) > before)
        return desk.notes[before]["more"]["approval"], answer

    desk.hold = hold
    return desk
