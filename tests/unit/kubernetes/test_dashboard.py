import json
import re
from unittest.mock import MagicMock

from prometheus_client import generate_latest

from ebpf_agent.audit.metrics import Metrics
from tools.steps import ROOT


def test_the_dashboard_asks_only_for_metrics_that_the_daemon_has():
    metrics = Metrics(("127.0.0.1", 0), MagicMock(), MagicMock(), MagicMock(), [])
    metrics.listener.close()
    metrics.count_answer("gate", "allow", 0.1)
    served = set(re.findall(r"ebpf_agent_\w+", generate_latest(metrics._registry).decode()))
    dashboard = json.loads((ROOT / "deploy/chart/files/dashboard.json").read_text())
    asked = set(re.findall(r"ebpf_agent_\w+", json.dumps(dashboard)))
    assert asked and asked <= served
