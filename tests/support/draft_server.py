"""A completions server on loopback that continues as a toy model does, and can misbehave."""

import asyncio
import json
from contextlib import suppress


def http(body, status=200, *headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"HTTP/1.1 {status} X", f"content-length: {len(body)}", *headers]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


class MockServer:
    """Its tokens are ASCII codes, plus `shift` if it has another vocabulary.

    `kind` is how it deals in ids: vllm, llama, takes-ids or text. `fault` is
    `async (request, writer) -> bytes | None`, where None lets the honest answer through.
    """

    def __init__(self, model, kind="vllm", shift=0, tls=None):
        self.model, self.kind, self.shift = model, kind, shift
        self.fault, self.port, self._tls = None, 0, tls
        self.heads, self.requests = [], []
        self._connections = set()

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"

    async def __aenter__(self):
        self._server = await asyncio.start_server(
            self._serve, "127.0.0.1", self.port, ssl=self._tls
        )
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections)

    async def _serve(self, reader, writer):
        self._connections.add(asyncio.current_task())
        with suppress(OSError, EOFError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                self.heads.append(head)
                answer = http({"data": [{"id": "first"}, {"id": "second"}]})
                if head.startswith("POST"):
                    size = head.lower().partition("content-length:")[2].split()[0]
                    request = json.loads(await reader.readexactly(int(size)))
                    self.requests.append(request)
                    answer = self.fault and await self.fault(request, writer)
                    answer = answer or self._complete(request)
                writer.write(answer)
        writer.close()
        self._connections.discard(asyncio.current_task())

    def _complete(self, request):
        prompt = request["prompt"]
        if self.kind == "text" and not isinstance(prompt, str):
            return http({"error": "the prompt must be a string"}, 400)
        own = prompt.encode() if isinstance(prompt, str) else [t - self.shift for t in prompt]
        tokens = self.model.greedy([token % 256 for token in own], request["max_tokens"])
        ids = [token + self.shift for token in tokens]
        choice = {"text": bytes(tokens).decode()}
        if self.kind == "vllm" and request.get("return_token_ids"):
            choice |= {"token_ids": ids, "prompt_token_ids": prompt}
        if self.kind == "llama" and request.get("logprobs"):
            choice["logprobs"] = {"content": [{"id": token} for token in ids]}
        return http({"choices": [choice], "usage": {"prompt_tokens": len(own)}})
