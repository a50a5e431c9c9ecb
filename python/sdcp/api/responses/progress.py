"""How far a response has got, and the event streams that follow that."""

import asyncio
from collections.abc import Iterable
from typing import Self

from starlette.types import Send

from sdcp.aio import Signal
from sdcp.api.http import sse
from sdcp.api.http.responses import ApiError, start_of_stream
from sdcp.api.openai import errors
from sdcp.api.responses.writer import Step, Writer
from sdcp.frontend.request import Json

_STEPS_AT_ONCE = 128


class Progress:
    """A response's steps so far, and its end or the reason why this router will not see that."""

    def __init__(self, first: Json) -> None:
        self.first = first  # the object before any output
        self.steps: list[Step] = []
        self.last: Json | None = None
        self.interruption: Exception | None = None
        self.changed = Signal()

    @classmethod
    def ended(cls, first: Json, end: Json) -> Self:
        progress = cls(first)
        progress.finish(end)
        return progress

    def finish(self, end: Json) -> None:
        """Takes the stored end, which may be another router's."""
        steps = end.get("steps", self.steps)
        if len(steps) < len(self.steps):
            self.interrupt(ApiError(409, "the response was ended at another router", "superseded"))
            return
        self.steps += [Step(*step) for step in steps[len(self.steps) :]]
        self.last = self.first | end["response"]
        self.changed.notify()

    def interrupt(self, error: Exception) -> None:
        self.interruption = error
        self.changed.notify()

    async def stream(self, send: Send, after: int = -1) -> None:
        """Sends the events whose sequence number is above `after`, as a whole HTTP response."""
        writer, taken = Writer(self.first), 0

        async def write(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        def unsent(events: Iterable[Json]) -> bytes:
            return b"".join(
                sse.named(event) for event in events if event["sequence_number"] > after
            )

        await send(start_of_stream(self.first["id"]))
        await write(unsent(writer.opening()))
        while taken < len(self.steps) or not (self.last or self.interruption):
            if steps := self.steps[taken : taken + _STEPS_AT_ONCE]:
                taken += len(steps)
                await write(unsent(event for step in steps for event in writer.write(step)))
                if taken < len(self.steps):
                    await asyncio.sleep(0)
                continue
            await self.changed.wait(sse.KEEP_ALIVE_S if self.first["background"] else None)
            if taken == len(self.steps) and not (self.last or self.interruption):
                await write(b":\n\n")  # so that a client can tell a slow model from a frozen router
        body, error = b"", self.interruption
        if self.last is not None:
            for event in writer.closing(self.last["status"]):  # each holds a whole item
                await write(unsent([event]))
                await asyncio.sleep(0)
            last = writer.last(self.last)
            if self.last["status"] == "failed":  # its output may be lost, and must not hide that
                last["sequence_number"] = max(last["sequence_number"], after + 1)
            body, most = unsent([last]), last["sequence_number"]
            if after > most:
                message = f"starting_after is {after}, but the events end at {most}"
                error = ApiError(400, message, "invalid_value", "starting_after")
        if error is not None:
            body = sse.named(_error_event(error, max(after, writer.sequence_number)))
        await write(body, more=False)


def _error_event(error: Exception, last_sent: int) -> Json:
    """It takes no number of its own, since the next event at another router will have that."""
    body = errors.document(errors.refusal(error))  # the member at which OpenAI's clients raise
    return {**body["error"], "type": "error", "sequence_number": last_sent, **body}
