"""Answers from a Cedar policy, inside the daemon."""

import time
from pathlib import Path

import msgspec

from ebpf_agent.deciders import files, terms
from ebpf_agent.deciders.client import Client
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.decision_point.cedar import CedarPolicy
from ebpf_agent.decision_point.query import Query
from ebpf_agent.errors import InputError
from ebpf_agent.policy.decider_schema import Decider


class CedarClient(Client):
    def __init__(self, config: Decider) -> None:
        for name in filter(None, (config.policy, config.entities)):
            files.read(name)  # refuses a FIFO, on which loading would hang
        entities = Path(config.entities) if config.entities else None
        self._policy = CedarPolicy.load(Path(config.policy), entities=entities)

    async def ask(self, question: Question) -> Answer:
        query = {**terms.parties(question), "context": terms.context(question, int(time.time()))}
        try:
            decision = self._policy.decide(msgspec.convert(query, Query))
        except InputError as error:
            raise DeciderError(str(error)) from error
        return Answer(decision.allowed, decision.reason)
