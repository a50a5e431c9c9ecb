"""A server on loopback that answers as a test tells it to, in the shapes of the API."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "scripted"
DROP = object()


def refusal(status, code, message, headers=()):
    return status, {"error": {"message": message, "type": "error", "code": code}}, dict(headers)


def event(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


class ScriptedApi(ThreadingHTTPServer):
    """`answer(body)` gives (status, JSON, headers), or events to stream, or DROP."""

    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = answer
        self.posts = []  # each one's path and body
        self.thawed = threading.Event()  # clear it, and nothing is answered
        self.thawed.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.thawed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self._reply((200, {"data": [{"id": MODEL}]}, {}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.posts.append((self.path, body))
        if (answer := self.server.answer(body)) is not DROP:
            self._reply(answer)

    def _reply(self, answer):
        self.server.thawed.wait()
        status, document, headers = answer if isinstance(answer, tuple) else (200, None, {})
        with suppress(OSError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if isinstance(answer, tuple):
                self.wfile.write(json.dumps(document).encode())
            else:
                for each in answer:
                    self.wfile.write(f"data: {json.dumps(each)}\n\n".encode())
