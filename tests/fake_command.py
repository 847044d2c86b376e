"""A `command` decider that does what the last word of each target says."""

import json
import os
import sys

late = []


def say(**reply):
    print(json.dumps(reply), flush=True)


for line in sys.stdin:
    question = json.loads(line)
    id, word = question["id"], question["target"].rpartition("/")[2].partition(".")[0]
    match word:
        case "yes":
            say(id=id, verdict="ALLOW", allow=True, toolCallId="1")
        case "no":
            say(id=id, verdict="BLOCK", allow=False, reason="Not this one.")
        case "hold":
            say(id=id, verdict="HOLD", allow=True)
        case "nonsense":
            say(id=id, verdict="MAYBE", allow=True)
        case "slow":
            late.append(id)
        case "catch-up":
            for each in late:
                say(id=each, verdict="ALLOW")
            say(id=id, verdict="BLOCK")
        case "say":
            print(question["args"][0].replace("$ID", id), flush=True)
        case "flood":
            print("x" * (2 << 20), end="", flush=True)
        case "describe":
            say(id=id, verdict="BLOCK", reason=json.dumps([os.getpid(), dict(os.environ)]))
        case "exit":
            sys.exit(3)
