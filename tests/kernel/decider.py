"""A decider in the test's own process, whose every answer the test gives."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.kernel.harness import PATIENCE


class Asked:
    def __init__(self, request):
        self.action, self.context = request["action"]["id"], request["context"]
        self.target = request["resource"]["id"]
        self._answer = queue.Queue()

    def say(self, allowed):
        self._answer.put(allowed)


class Decider(ThreadingHTTPServer):
    """Answers by `rule`; where that gives None, the question waits in `next()`."""

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.rule = lambda asked: None
        self.seen, self._waiting = [], queue.Queue()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def config(self, **more):
        address = f"127.0.0.1:{self.server_port}"
        settings = {"timeout": 120, "batch": 1, "concurrency": 512, "retries": 0}
        return {"kind": "agentguard-http", "address": address, **settings, **more}

    def next(self):
        return self._waiting.get(timeout=PATIENCE)

    def answer(self, asked):
        self.seen.append(asked)
        if (allowed := self.rule(asked)) is not None:
            return allowed
        self._waiting.put(asked)
        return asked._answer.get()

    def handle_error(self, *_):
        pass  # the daemon has stopped waiting

    def __exit__(self, *_):
        for asked in self.seen:
            asked.say(False)
        self.shutdown()
        self.socket.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps({"decision": self.server.answer(Asked(request))}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def ask(daemon, decider, *rules, proxies=(), default=None, **settings):
    """Makes rules that have no action of their own ask the decider."""
    asking = {"action": "ask", "decider": "gate"}
    numbered = [
        {"id": f"r{index}", **({} if "action" in rule else asking), **rule}
        for index, rule in enumerate(rules)
    ]
    profile = {"rules": numbered, "default": default or {}}
    daemon.profiles(test=profile, deciders={"gate": decider.config(**settings)}, proxies=proxies)
