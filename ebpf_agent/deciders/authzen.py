"""Asks a decider that speaks AuthZEN 1.0."""

import time
from collections.abc import Hashable
from typing import Any

from ebpf_agent.deciders import terms
from ebpf_agent.deciders.http import Decision, HttpClient
from ebpf_agent.deciders.question import DeciderError, Question

_REASON_KEYS = "reason", "reason_user", "reason_admin"  # the standard fixes none; it shows these


class AuthzenClient(HttpClient):
    execute_all = {"options": {"evaluations_semantic": "execute_all"}}  # noqa: RUF012

    def evaluation(self, question: Question) -> dict[str, Any]:
        """The facts go twice, as Cerbos shows its policies only the properties."""
        parties = terms.parties(question)
        return {
            "subject": parties["subject"] | {"properties": terms.about_agent(question)},
            "action": {"name": parties["action"]["id"]},
            "resource": parties["resource"] | {"properties": terms.about_operation(question)},
            "context": terms.context(question, int(time.time())),
        }

    def batch_key(self, question: Question) -> Hashable:
        # Cerbos judges all with one subject and resource by the properties of the first of them.
        parties = terms.parties(question)
        return parties["subject"]["id"], parties["resource"]["id"]

    def reason(self, decision: Decision) -> object:
        context = decision.context or {}
        if error := context.get("error"):
            raise DeciderError(f"failed: {error}")
        reason = next(filter(None, map(context.get, _REASON_KEYS)), None)
        return " ".join(map(str, reason.values())) if isinstance(reason, dict) else reason
