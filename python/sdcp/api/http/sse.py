"""Streams a job as server-sent events, with event ids from which it can be resumed."""

import asyncio
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Protocol

from starlette.types import Send

from sdcp.aio import together
from sdcp.api.http.responses import ApiError, json_pieces, start_of_stream, to_json
from sdcp.errors import SdcpError
from sdcp.frontend.completion import Delta
from sdcp.frontend.events import Event
from sdcp.frontend.jobs import Job
from sdcp.frontend.request import Json

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 2.0
_SLICE_BYTES = 64 << 10
# An event id counts each choice's tokens sent, since a replay may cut them into other events.
# A 0 before the count says that all but the choice's last event has been sent.
_UNOPENED, _FINISHED, _CLOSED = "-", "f", "end"
_EVENT_ID = re.compile(r"end|(-|f|[0-9]{1,9})(\.(-|f|[0-9]{1,9}))*")


class LargeEvent(dict[str, object]):
    """An event that is encoded in slices, between which the event loop runs."""


class Encoder(Protocol):
    """Writes a job's output as the stream events of one API."""

    id: str  # of the response

    def opening(self, index: int) -> list[Json]:
        """The events that go before a choice's first token."""

    def encode(self, index: int, delta: Delta, events: list[Event]) -> list[Json]:
        """The events for more of a choice's output, if it has anything to show."""

    def closing(self) -> list[Json]:
        """The events that follow the end of every choice."""

    def trailer(self, error: Exception | None) -> bytes:
        """The last bytes of the stream, which report the error if there is one."""


def check_event_id(event_id: str) -> None:
    if event_id and not _EVENT_ID.fullmatch(event_id):
        raise ApiError(400, "Last-Event-ID is not the id of an event", "invalid_value")


def check_sent(event_id: str, lengths: list[int]) -> None:
    """Refuses a checked event id that a response with choices of these lengths has not sent."""
    for place, length in zip(_places(event_id, len(lengths)), lengths, strict=True):
        if _tokens_sent(place) > length:
            message = f"the response has no token {place}, which Last-Event-ID names"
            raise ApiError(400, message, "invalid_value")


def _places(event_id: str, choices: int) -> list[str]:
    """Reads a checked event id. An empty one is the start."""
    if event_id in ("", _CLOSED):
        return [_FINISHED if event_id else _UNOPENED] * choices
    if event_id.count(".") + 1 != choices:
        raise ApiError(400, "Last-Event-ID is from another response", "invalid_value")
    return event_id.split(".")


def _tokens_sent(place: str) -> int:
    return int(place) if place.isdigit() else 0


class EventStream:
    """Sends a job's events, from after `event_id`.

    Only a resumable stream has ids and comments, since some clients take every line for data.
    """

    def __init__(
        self, job: Job, encoder: Encoder, event_id: str, resumable: bool, send: Send
    ) -> None:
        self._job = job
        self._encoder = encoder
        self._places = _places(event_id, len(job.completions))
        self._closed = event_id == _CLOSED  # the closing events have been sent too
        self._resumable = resumable
        self._owed: dict[int, list[Json]] = {}  # the last event of choices that lack only that
        self._send = send
        self._turn = asyncio.Lock()  # keeps writes in order, as an id covers all before it

    async def catch_up(self) -> None:
        """Brings an adopted job and the encoder to their state when the event was sent."""
        for index, place in enumerate(self._places):
            completion, output = self._job.completions[index], self._job.outputs[index]
            ended = place == _FINISHED or (place != "0" and place.startswith("0"))
            async for delta in completion if ended else completion.skip(_tokens_sent(place)):
                last = self._encoder.encode(index, delta, output.parse(delta))[-1:]
                if delta.finish_reason and place != _FINISHED:
                    self._owed[index] = last

    async def run(self, arrived_at: float) -> None:
        """Runs the job, and sends the whole response."""
        await self._open()
        try:
            work = self._job.run(self._relay, arrived_at)
            if self._resumable:
                work = together([work, self._keep_alive()], asyncio.FIRST_COMPLETED)
            await work
        except Exception as error:  # the status has gone out, so an event must tell the client
            if not isinstance(error, SdcpError):
                log.exception("a stream failed")
            # It has no id, since the places may count events that never went out.
            body = self._encoder.trailer(error)
        else:
            closing = [] if self._closed else self._encoder.closing()
            self._closed = True
            body = b"".join(self._frames(closing)) + self._encoder.trailer(None)
        await self._write([body], more=False)

    async def _open(self) -> None:
        await self._send(start_of_stream(self._encoder.id))
        body: list[bytes] = []
        for index, place in enumerate(self._places):
            if place == _UNOPENED and (opening := self._encoder.opening(index)):
                self._places[index] = "0"
                body += self._frames(opening)
        for index, last in self._owed.items():
            self._places[index] = _FINISHED
            body += self._frames(last)
        await self._write(body)

    async def _relay(self, index: int, delta: Delta, events: list[Event]) -> None:
        count = _tokens_sent(self._places[index]) + len(delta.token_ids)
        documents = self._encoder.encode(index, delta, events)
        if delta.finish_reason is None:
            self._places[index] = str(count)
            body = self._frames(documents)
        else:
            self._places[index] = f"0{count}"
            body = self._frames(documents[:-1])
            self._places[index] = _FINISHED
            body = chain(body, self._frames(documents[-1:]))
        if documents:
            await self._write(body)

    async def _keep_alive(self) -> None:
        """Sends comments, so that a client can tell a slow model from a frozen router."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            await self._write([b":\n\n"])

    def _frames(self, documents: list[Json]) -> Iterator[bytes]:
        """Frames events. Only the last has the id, which is true only once all have arrived."""
        frames = [*map(_frame_pieces, documents)]
        if frames and self._resumable:
            event_id = _CLOSED if self._closed else ".".join(self._places)
            frames.insert(-1, [f"id: {event_id}\n".encode()])
        return chain(*frames)

    async def _write(self, pieces: Iterable[bytes], more: bool = True) -> None:
        async with self._turn:
            data, paused_at = bytearray(), 0
            for piece in pieces:
                if len(data) - paused_at > _SLICE_BYTES:
                    paused_at = len(data)
                    await asyncio.sleep(0)
                data += piece
            body = bytes(data)
            await self._send({"type": "http.response.body", "body": body, "more_body": more})


def _frame_pieces(document: Json) -> Iterable[bytes]:
    if isinstance(document, LargeEvent):
        return chain([b"data: "], json_pieces(document), [b"\n\n"])
    return [frame(document)]


def frame(document: Json) -> bytes:
    return b"data: %s\n\n" % to_json(document)


def event_line(document: Json) -> bytes:
    return f"event: {document['type']}\n".encode()


def named(document: Json) -> bytes:
    """An event's frame, with its name."""
    return event_line(document) + frame(document)
