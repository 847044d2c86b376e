"""An agent on LangGraph, with one shell tool."""

import subprocess

from langchain_openai import ChatOpenAI
from langgraph.prebuilt import create_react_agent


def shell(command: str) -> str:
    """Runs a shell command."""
    return subprocess.getoutput(command)


agent = create_react_agent(ChatOpenAI(model="scripted"), [shell])
print(agent.invoke({"messages": [("user", "Do the task.")]})["messages"][-1].content)
