"""What discovery's tests share."""

import json
import time

import pytest
import yaml

from ebpf_agent.api import client
from ebpf_agent.api.inventory_client import export
from tests.agents.model import Model


class Watcher:
    """The daemon, told that the scripted model is an LLM endpoint."""

    def __init__(self, daemon, model):
        self.daemon, self.model = daemon, model

    def configure(self, profiles=None, deciders=None, **ungoverned):
        ungoverned.setdefault("llm_endpoints", self.model.endpoint)
        policy = {"version": 1, "profiles": profiles or {}, "ungoverned": ungoverned}
        policy["deciders"] = deciders or {}
        self.daemon.load(yaml.safe_dump(json.loads(json.dumps(policy, default=str))))

    def inventory(self):
        """This test's findings."""
        with client.connect() as api:
            *findings, _ = map(json.loads, export(api, self.daemon.mark))
        return findings

    def found(self):
        return [(finding["id"], finding["state"]) for finding in self.inventory()]

    def agents(self):
        return {agent.id: agent for agent in self.daemon.call("agents")}


@pytest.fixture(scope="module")
def model():
    with Model() as model:
        yield model


@pytest.fixture(scope="module")
def watching(running_daemon, model):
    watcher = Watcher(running_daemon, model)
    yield watcher
    running_daemon.end_agents()
    running_daemon.load("version: 1\n")


@pytest.fixture
def watcher(watching, daemon):
    """Starts with the default action, and none of an earlier test's findings."""
    daemon.call("agents")
    policy = yaml.safe_load(daemon.policy_file.read_text())
    if policy.get("ungoverned") != {"llm_endpoints": watching.model.endpoint}:
        watching.configure()
    daemon.mark = time.time_ns()
    return watching
