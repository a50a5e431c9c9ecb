"""A reply as server-sent events, and the event ids from which it can be resumed."""

import asyncio
import re
from dataclasses import dataclass
from typing import Self

from starlette.types import Send

from sdcp.api.openai.errors import ApiError, to_json
from sdcp.api.openai.replies import Json, Reply
from sdcp.frontend.completion import Delta

KEEP_ALIVE_S = 2.0
_UNOPENED, _FINISHED, _CLOSED = "-", "f", "end"
_EVENT_ID = re.compile(r"end|(-|f|[0-9]{1,9})(\.(-|f|[0-9]{1,9}))*")


@dataclass
class Cursor:
    """What a client has of each choice. Tokens are counted, as a replay groups them otherwise."""

    places: list[str]
    closed: bool = False  # it has the event with the usage too

    @staticmethod
    def check(event_id: str) -> None:
        if event_id and not _EVENT_ID.fullmatch(event_id):
            raise ApiError(400, "Last-Event-ID is not the id of an event", "invalid_value")

    @classmethod
    def at(cls, event_id: str, choices: int) -> Self:
        """An empty id is the start."""
        if event_id in ("", _CLOSED):
            return cls([_FINISHED if event_id else _UNOPENED] * choices, closed=bool(event_id))
        if event_id.count(".") + 1 != choices:
            raise ApiError(400, "Last-Event-ID is from another response", "invalid_value")
        return cls(event_id.split("."))

    def finished(self, index: int) -> bool:
        return self.places[index] == _FINISHED

    def tokens(self, index: int) -> int:
        return int(self.places[index]) if self.places[index].isdigit() else 0

    def __str__(self) -> str:
        return _CLOSED if self.closed else ".".join(self.places)


class EventStream:
    """Only a resumable stream has ids and comments: some clients take every line for data."""

    def __init__(self, reply: Reply, cursor: Cursor, resumable: bool, send: Send) -> None:
        self._reply = reply
        self._cursor = cursor
        self._resumable = resumable
        self._send = send
        self._turn = asyncio.Lock()  # an id speaks for every event before it

    async def open(self) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
            (b"x-request-id", self._reply.id.encode()),
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        body = b""
        for index, event in enumerate(self._reply.opening()):
            if self._cursor.places[index] == _UNOPENED:
                self._cursor.places[index] = "0"
                body += self._frame(event)
        await self._write(body)

    async def relay(self, index: int, delta: Delta) -> None:
        count = self._cursor.tokens(index) + len(delta.token_ids)
        self._cursor.places[index] = _FINISHED if delta.finish_reason else str(count)
        if (event := self._reply.event(index, delta)) is not None:
            await self._write(self._frame(event))

    async def keep_alive(self) -> None:
        """Lets a client tell a slow model from a frozen router. Until cancelled."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            await self._write(b":\n\n")

    async def close(self, error: ApiError | None) -> None:
        """An error has no id, since the cursor may count events that never went out."""
        if error is None:
            events = [] if self._cursor.closed else self._reply.closing()
            self._cursor.closed = True
            body = b"".join(map(self._frame, events))
        else:
            body = b"data: %s\n\n" % to_json(error.document())
        await self._write(body + b"data: [DONE]\n\n", more=False)

    def _frame(self, event: Json) -> bytes:
        head = f"id: {self._cursor}\n".encode() if self._resumable else b""
        return b"%sdata: %s\n\n" % (head, to_json(event))

    async def _write(self, body: bytes, more: bool = True) -> None:
        async with self._turn:
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
