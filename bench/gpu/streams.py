"""Many streaming completions at once, read by one thread.

While time counts, it only stores bytes and counts the tokens in them. HTTP and JSON are parsed
afterwards, so that the client keeps up with many times the events that a server can send.
"""

import json
import selectors
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import urlsplit

import h11

from sdcp.errors import SdcpError

_TOKEN = b'"origin"'  # each token that sdcp lists has this key
_SILENCE_S = 60.0


class Stream:
    """One request, and what has come of its response."""

    def __init__(self, address: tuple[str, int], body: Mapping[str, object]) -> None:
        self.count = 0  # of tokens
        self.first_token_at = 0.0
        self._received = bytearray()
        self._http = h11.Connection(h11.CLIENT)
        content = json.dumps({**body, "stream": True, "sdcp": {"tokens": True}}).encode()
        headers = [("host", "{}:{}".format(*address)), ("connection", "close")]
        headers += [("content-type", "application/json"), ("content-length", str(len(content)))]
        head = self._http.send(
            h11.Request(method="POST", target="/v1/completions", headers=headers)
        )
        self.request = head + content
        self.socket = socket.create_connection(address, _SILENCE_S)

    def read(self) -> int:
        """Takes what has arrived, and returns how many tokens that brought."""
        if not (data := self.socket.recv(1 << 16)):
            raise SdcpError(f"a stream ended early, with {bytes(self._received[-400:])!r}")
        start = max(0, len(self._received) - len(_TOKEN) + 1)
        self._received += data
        count = self._received.count(_TOKEN, start)
        if not self.count:
            self.first_token_at = time.perf_counter()
        self.count += count
        return count

    def tokens(self) -> list[int]:
        """The tokens of every whole event. Call it once, when the stream is done with."""
        self._http.receive_data(bytes(self._received))
        parts = iter(self._http.next_event, h11.NEED_DATA)
        body = b"".join(part.data for part in parts if isinstance(part, h11.Data))
        events = (json.loads(x[6:]) for x in body.split(b"\n")[:-1] if x.startswith(b"data: {"))
        choices = (choice for event in events for choice in event.get("choices", ()))
        return [token["id"] for choice in choices for token in choice["sdcp"]["tokens"]]


class Streams:
    """Requests that start together. None may end by itself; `close` cancels them."""

    def __init__(self, url: str, bodies: Sequence[Mapping[str, object]]) -> None:
        parts = urlsplit(url)
        self.each = [Stream((str(parts.hostname), parts.port or 80), body) for body in bodies]
        self.count = 0  # of all streams' tokens
        self._selector = selectors.DefaultSelector()
        self.began_at = time.perf_counter()
        for stream in self.each:
            stream.socket.sendall(stream.request)
            self._selector.register(stream.socket, selectors.EVENT_READ, stream)

    def read_until(self, done: Callable[[], bool]) -> None:
        while not done():
            if not self._read(_SILENCE_S):
                raise SdcpError(f"the server sent nothing for {_SILENCE_S:.0f} s")

    def catch_up(self) -> None:
        """Reads what waits, and on to a fresh token, so that `count` is true of this moment."""
        while self._read(0):
            pass
        count = self.count
        self.read_until(lambda: self.count > count)

    def close(self) -> None:
        self._selector.close()
        for stream in self.each:
            stream.socket.close()

    def _read(self, timeout_s: float) -> bool:
        ready = self._selector.select(timeout_s)
        for key, _ in ready:
            self.count += key.data.read()
        return bool(ready)
