"""Writes a response's output items, and the stream events that build them. No I/O.

Events follow from the steps alone, so every router numbers them alike.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from sdcp.api.responses.tools import call_members, custom_input
from sdcp.frontend.request import Json

PREFIX = "resp_"
_ITEM_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}
# The API has no event for a cancelled response, and a stream needs a last one.
_LAST_EVENTS = {"completed": "completed", "failed": "failed"}


class Step(NamedTuple):
    """More of the output. It is stored as a list of these fields."""

    kind: Literal["message", "reasoning", "call", "arguments"]
    text: str  # of a call, its function's name
    call_id: str = ""
    logprobs: list[Json] | None = None


def response_of(item_id: str) -> str:
    """The id of the response whose output has this item, if any has."""
    return PREFIX + item_id.partition("_")[2].rpartition("_")[0]


class Writer:
    """Builds on `response`, which is the object as it stands before any output."""

    def __init__(self, response: Json) -> None:
        self.output: list[Json] = []  # the items that are done
        self.sequence_number = -1  # of the latest event
        self._response = response
        self._calls = dict(call_members(response["tools"]))
        self._item: Json | None = None
        self._texts: list[str] = []
        self._logprobs: list[Json] = []

    def opening(self) -> Iterator[Json]:
        first = self._response
        if first["background"]:
            first = first | {"status": "queued"}
        yield self._event("created", response=first)
        if first["background"]:
            yield self._event("queued", response=first)
        yield self._event("in_progress", response=self._response)

    def write(self, step: Step) -> Iterator[Json]:
        if step.kind == "call":
            call = self._calls[step.text] | {"call_id": f"call_{step.call_id}"}
            yield from self._open(call | {"input" if _is_custom(call) else "arguments": ""})
            return
        if step.kind != "arguments" and (self._item or {}).get("type") != step.kind:
            yield from self._open_text(step.kind)
        assert self._item is not None
        self._texts.append(step.text)
        if step.kind == "message":
            self._logprobs += step.logprobs or ()
            yield self._in_part("output_text.delta", delta=step.text, logprobs=step.logprobs or [])
        elif step.kind == "reasoning":
            yield self._in_part("reasoning_text.delta", delta=step.text)
        elif not _is_custom(self._item):
            yield self._in_item("function_call_arguments.delta", delta=step.text)

    def closing(self, status: str) -> Iterator[Json]:
        """Ends the output of a response with this status."""
        if status == "completed" and self._item is None:  # clients expect some answer
            yield from self._open_text("message")
        yield from self._close("completed" if status == "completed" else "incomplete")

    def last(self, response: Json) -> Json:
        return self._event(_LAST_EVENTS.get(response["status"], "incomplete"), response=response)

    def _open_text(self, kind: str) -> Iterator[Json]:
        own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        yield from self._open({"type": kind, **own, "content": []})
        yield self._in_part("content_part.added", part=self._part())

    def _open(self, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        session = self._response["id"].removeprefix(PREFIX)
        item_id = f"{_ITEM_PREFIXES[item['type']]}_{session}_{len(self.output)}"
        self._item = {"id": item_id, **item, "status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self.output), item=self._item)

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._item) is None:
            return
        text, done = "".join(self._texts), Json(status=status)
        if _is_custom(item):
            done["input"] = custom_input(text)
            yield self._in_item("custom_tool_call_input.delta", delta=done["input"])
            yield self._in_item("custom_tool_call_input.done", input=done["input"])
        elif item["type"] == "function_call":
            done["arguments"] = text
            yield self._in_item("function_call_arguments.done", name=item["name"], arguments=text)
        else:
            done["content"] = [part := self._part()]
            told = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._in_part(f"{part['type']}.done", **told)
            yield self._in_part("content_part.done", part=part)
        yield self._event("output_item.done", output_index=len(self.output), item=item | done)
        self.output.append(item | done)
        self._item, self._texts, self._logprobs = None, [], []

    def _part(self) -> Json:
        assert self._item is not None
        text = "".join(self._texts)
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = [*self._logprobs]
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _in_part(self, kind: str, **members: object) -> Json:
        return self._in_item(kind, content_index=0, **members)

    def _in_item(self, kind: str, **members: object) -> Json:
        assert self._item is not None
        return self._event(kind, item_id=self._item["id"], output_index=len(self.output), **members)

    def _event(self, kind: str, **members: object) -> Json:
        self.sequence_number += 1
        return {"type": f"response.{kind}", "sequence_number": self.sequence_number, **members}


def _is_custom(item: Json) -> bool:
    return bool(item["type"] == "custom_tool_call")
