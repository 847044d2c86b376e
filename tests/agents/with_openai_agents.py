"""An agent on openai-agents, with a shell tool and the MCP server that its arguments start."""

import asyncio
import subprocess
import sys

from agents import Agent, Runner, function_tool
from agents.mcp import MCPServerStdio


@function_tool
def shell(command: str) -> str:
    """Runs a shell command."""
    return subprocess.getoutput(command)


async def main(command, *args):
    server = MCPServerStdio({"command": command, "args": args}, client_session_timeout_seconds=300)
    async with server:
        agent = Agent(name="worker", model="scripted", tools=[shell], mcp_servers=[server])
        print((await Runner.run(agent, "Do the task.")).final_output)


asyncio.run(main(*sys.argv[1:]))
