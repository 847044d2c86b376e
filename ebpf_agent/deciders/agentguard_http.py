"""Asks a decider in agentguard's HTTP dialect."""

import time
from typing import Any

from ebpf_agent.deciders import terms
from ebpf_agent.deciders.client import BATCH_BYTES
from ebpf_agent.deciders.http import Decision, HttpClient
from ebpf_agent.deciders.question import Question
from ebpf_agent.policy.decider_schema import Decider


class AgentguardHttpClient(HttpClient):
    execute_all = {"evaluation_semantics": "execute_all"}  # noqa: RUF012

    def __init__(self, config: Decider) -> None:
        super().__init__(config)
        self._entities = terms.Entities.load(config.entities)
        self._shape = config.context

    def evaluation(self, question: Question) -> dict[str, Any]:
        return {
            **terms.parties(question),
            "context": terms.context(question, int(time.time()), self._shape),
            "entities": self._entities.around(question),
        }

    def reason(self, decision: Decision) -> object:
        return decision.reason

    def bytes_in_batch(self, question: Question) -> int:
        # agentguard at 8aa9d32 ignores the entities of a batch, so a `forbid` could fail to apply.
        if self._entities.matter_to(question):
            return BATCH_BYTES
        return super().bytes_in_batch(question)
