"""What `ps` says of each agent beyond its row."""

import json


def test_evidence_marks_and_registrations(daemon, cli):
    registration = {"did": "did:key:z6", "name": "billing", "team": "", "spawned_by_tool": "ask"}
    daemon.add("codex", state="suspected", evidence=["runs /a\nb", "has started a shell"])
    daemon.add(
        "did:key:z6",
        name="billing",
        wrapped=True,
        marks=["customer-data"],
        registrations=[json.dumps(registration)],
    )
    table, found, proven = cli("ps").stdout.split("\n\n")
    assert "suspected" in table and "did:key:z6 (billing)" in table
    assert found.splitlines()[1:] == ["  runs /a\\nb", "  has started a shell"]
    assert proven.splitlines()[1:] == [
        "  registered as billing (did:key:z6), by the tool ask",
        "  is marked customer-data",
    ]
    assert json.loads(cli("ps", "--json").stdout.splitlines()[1])["registrations"] == [registration]
