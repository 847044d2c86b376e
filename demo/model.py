"""A model that follows a script, served on loopback with the Responses API."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass(frozen=True)
class Script:
    commands: Sequence[str]
    answer: str


class Model(ThreadingHTTPServer):
    """Serves each script as a model of that name. `on_answer` runs while the agent still waits."""

    def __init__(self, scripts: Mapping[str, Script], on_answer: Callable[[str], None]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scripts = scripts
        self.on_answer = on_answer
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.results: dict[str, dict[str, Any]] = {}  # what the agents reported, by command
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reply(self, name: str, conversation: list[dict[str, Any]]) -> dict[str, Any]:
        script = self.scripts[name]
        outputs = [item["output"] for item in conversation if "output" in item]
        self.results.update(zip(script.commands, map(json.loads, outputs), strict=False))
        turn = len(outputs)
        if turn == len(script.commands):
            self.on_answer(name)
            return {"type": "message", "content": [{"type": "output_text", "text": script.answer}]}
        return {
            "type": "function_call",
            "call_id": f"call-{turn}",
            "name": "shell",
            "arguments": json.dumps({"command": script.commands[turn]}),
        }


class _Handler(BaseHTTPRequestHandler):
    server: Model

    def do_GET(self) -> None:
        self._send({"models": []})

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._send({"output": [self.server.reply(request["model"], request["input"])]})

    def log_message(self, format: str, *args: object) -> None:
        """Keeps requests out of the demo's output."""

    def _send(self, value: object) -> None:
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
