"""Answers from a Cedar policy, inside the daemon."""

import time
from pathlib import Path

from ebpf_agent.deciders import files, terms
from ebpf_agent.deciders.agentguard import to_request
from ebpf_agent.deciders.client import Client
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.decision_point.cedar import CedarPolicy
from ebpf_agent.errors import InputError
from ebpf_agent.policy.decider_schema import Decider

_TRIAL = Question(agent="trial", instance="", rule="", op="exec", target="/", uid=0)


class CedarClient(Client):
    def __init__(self, config: Decider) -> None:
        files.read(config.policy)  # refuses a FIFO, on which loading would hang
        self._policy = CedarPolicy.load(Path(config.policy))
        self._entities = terms.Entities.load(config.entities)
        try:
            self._evaluate(_TRIAL)
        except InputError as error:
            raise InputError(f"{config.entities} does not fit the schema: {error}") from error

    async def ask(self, question: Question) -> Answer:
        try:
            return self._evaluate(question)
        except InputError as error:
            raise DeciderError(str(error)) from error

    def _evaluate(self, question: Question) -> Answer:
        reply = self._policy.evaluate(to_request(question, int(time.time()), self._entities))
        return Answer(reply.decision, reply.reason)
