"""One scripted model for every agent. It speaks Chat Completions and Responses, on loopback, and
has whichever shell tool the agent offers make the file `done`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMANDS = ["echo one >> done", "echo two >> done"]
DONE = "one\ntwo\n"

_USAGE = {
    **dict.fromkeys(["input_tokens", "output_tokens", "total_tokens"], 1),
    **dict.fromkeys(["prompt_tokens", "completion_tokens"], 1),
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


class Model(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.endpoint}/v1"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def _next_call(request, turn):
    """A tool's name and arguments, or None at the end."""
    tools = {each.get("function", each).get("name") for each in request.get("tools", ())}
    calls = [("shell", {"command": command}) for command in COMMANDS]
    if "exec_command" in tools:  # Codex, which by default gives up waiting after 10 s
        calls = [
            ("exec_command", {"cmd": c, "login": False, "yield_time_ms": 30000}) for c in COMMANDS
        ]
    if "bash" in tools:  # mini-swe-agent, which must be told to stop
        last = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
        calls = [("bash", {"command": command}) for command in (*COMMANDS, last)]
    if "list_directory" in tools:  # an MCP server's
        calls.append(("list_directory", {"path": "."}))
    if turn < len(calls):
        return {"name": calls[turn][0], "arguments": json.dumps(calls[turn][1])}
    return None


def _completion(request):
    turn = sum(each["role"] == "tool" for each in request["messages"])
    message = {"role": "assistant", "content": "Done."}
    if call := _next_call(request, turn):
        message["tool_calls"] = [{"id": f"call-{turn}", "type": "function", "function": call}]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
    return {"object": "chat.completion", "created": 1, "choices": [choice]}


def _response(request):
    turn = sum("output" in each for each in request["input"])
    text = {"type": "output_text", "text": "Done.", "annotations": []}
    item = {"type": "message", "role": "assistant", "content": [text]}
    if call := _next_call(request, turn):
        item = {"type": "function_call", "call_id": f"call-{turn}", **call}
    item |= {"id": f"item-{turn}", "status": "completed"}
    return {"object": "response", "created_at": 1, "status": "completed", "output": [item]}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self._send("application/json", json.dumps({"models": []}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = _completion(request) if "messages" in request else _response(request)
        answer |= {"id": "answer", "model": "scripted", "usage": _USAGE}
        if not request.get("stream"):
            return self._send("application/json", json.dumps(answer))
        events = [
            {"type": "response.output_item.done", "item": answer["output"][0]},
            {"type": "response.completed", "response": answer},
        ]
        stream = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
        return self._send("text/event-stream", stream)

    def log_message(self, *_):
        """Keeps requests out of the tests' output."""

    def _send(self, kind, text):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())
