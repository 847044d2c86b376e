"""An agent with no SDK at all."""

import json
import os
import subprocess
from urllib.request import urlopen

url, messages = os.environ["OPENAI_BASE_URL"] + "/chat/completions", []
while True:
    answer = json.load(urlopen(url, json.dumps({"messages": messages}).encode()))
    if not (calls := answer["choices"][0]["message"].get("tool_calls")):
        break
    command = json.loads(calls[0]["function"]["arguments"])["command"]
    messages.append({"role": "tool", "content": subprocess.getoutput(command)})
