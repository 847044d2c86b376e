"""An ordinary agent with a shell tool. Nothing in it knows about ebpf-agent.

Usage: agent.py NAME TASK, with the model's address in MODEL_URL.
"""

import os
import subprocess
import sys
from typing import Any

from phaseo_agent import AgentTool, create_agent, create_gateway_agent_client


def main(name: str, task: str) -> None:
    def shell(arguments: dict[str, str], _context: object) -> dict[str, Any]:
        print(f"[{name}] $ {arguments['command']}", flush=True)
        output = []
        with subprocess.Popen(
            arguments["command"],
            shell=True,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            for line in process.stdout or ():
                print(f"    {line}", end="", flush=True)
                output.append(line)
        return {"status": process.returncode, "output": "".join(output)}

    parameters = {"type": "object", "properties": {"command": {"type": "string"}}}
    tool = AgentTool("shell", shell, "Runs a shell command.", parameters)
    agent = create_agent({"id": name, "model": name, "tools": [tool]})
    options = {"api_key": "not-a-real-key", "base_url": os.environ["MODEL_URL"]}
    result = agent.run(input=task, client=create_gateway_agent_client(client_options=options))
    print(f"[{name}] {result.output}")


if __name__ == "__main__":
    main(*sys.argv[1:])
