"""Writes a job's output as Anthropic's stream events, or as one message. No I/O."""

from typing import Literal, NamedTuple

from sdcp.api.anthropic import errors, opaque
from sdcp.api.anthropic.note import MessageNote
from sdcp.api.http.responses import to_json
from sdcp.api.http.sse import named
from sdcp.frontend.completion import Delta, ListedToken, listed_tokens
from sdcp.frontend.events import CallArguments, CallStart, Event, Finish, Reasoning
from sdcp.frontend.jobs import Job
from sdcp.frontend.request import Json

PREFIX = "msg_"

_Kind = Literal["text", "thinking", "tool_use"]


class _OpenBlock(NamedTuple):
    kind: _Kind
    start: Json  # the block as it is before any delta
    pieces: list[str]


class MessageReply:
    """The response to one request: an `sse.Encoder`, or `keep` for each delta and then `whole`.

    A call's input goes out in one piece at its end: clients fail on JSON that turns out invalid.
    """

    def __init__(self, job: Job, note: MessageNote, request_id: str) -> None:
        self.id = PREFIX + job.id
        self.request_id = request_id or self.id
        self._job = job
        self._note = note
        self._content: list[Json] = []  # the blocks that have ended
        self._open: _OpenBlock | None = None
        self._tokens: list[ListedToken] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def opening(self, index: int) -> list[Json]:
        usage = _input_usage(self._job.usage()[0], cached=0) | {"output_tokens": 0}
        return [{"type": "message_start", "message": self._message([], usage)}]

    def encode(self, index: int, delta: Delta, events: list[Event]) -> list[Json]:
        if self._note.lists_tokens:
            self._tokens += listed_tokens(delta)
        return [document for event in events for document in self._write(event)]

    def closing(self) -> list[Json]:
        return []

    def trailer(self, error: Exception | None) -> bytes:
        return named(errors.document(errors.refusal(error), self.request_id)) if error else b""

    async def keep(self, index: int, delta: Delta, events: list[Event]) -> None:
        self.encode(index, delta, events)

    def whole(self) -> Json:
        return self._message(self._content, self._usage()) | {"sdcp": self._summary()}

    @property
    def has_ended(self) -> bool:
        return self._job.completions[0].finish_reason is not None

    def _write(self, event: Event) -> list[Json]:
        if isinstance(event, Finish):
            self._stop = self._stop_of(event)
            ending = {"delta": self._stop, "usage": self._usage(), "sdcp": self._summary()}
            return [*self._end(), {"type": "message_delta", **ending}, {"type": "message_stop"}]
        if isinstance(event, CallStart):
            call = {"id": f"toolu_{event.id}", "name": event.name, "input": {}}
            return self._begin("tool_use", call)
        documents: list[Json] = []
        kind: _Kind = "thinking" if isinstance(event, Reasoning) else "text"
        is_shown = not isinstance(event, CallArguments)
        if is_shown and (self._open is None or self._open.kind != kind):
            empty = {"thinking": "", "signature": ""} if kind == "thinking" else {"text": ""}
            documents = self._begin(kind, empty)
        assert self._open is not None  # a call starts before its arguments
        self._open.pieces.append(event.text)
        if is_shown and not (kind == "thinking" and self._note.omits_thinking):
            documents.append(self._delta(f"{kind}_delta", **{kind: event.text}))
        return documents

    def _begin(self, kind: _Kind, members: Json) -> list[Json]:
        documents, start = self._end(), {"type": kind, **members}
        self._open = _OpenBlock(kind, start, [])
        return [*documents, self._event("content_block_start", content_block=start)]

    def _end(self) -> list[Json]:
        """Ends the open block, if there is one."""
        if (block := self._open) is None:
            return []
        text, documents = "".join(block.pieces), []
        members: Json = {"text": text}
        if block.kind == "thinking":
            shown, omitted = ("", text) if self._note.omits_thinking else (text, "")
            members = {"thinking": shown, "signature": opaque.signature(omitted)}
            documents.append(self._delta("signature_delta", signature=members["signature"]))
        elif block.kind == "tool_use":
            members = {"input": opaque.tool_input(text)}
            written = to_json(members["input"]).decode()
            documents.append(self._delta("input_json_delta", partial_json=written))
        documents.append(self._event("content_block_stop"))
        self._content.append(block.start | members)
        self._open = None
        return documents

    def _event(self, kind: str, **members: object) -> Json:
        return {"type": kind, "index": len(self._content), **members}

    def _delta(self, kind: str, **members: str) -> Json:
        return self._event("content_block_delta", delta={"type": kind, **members})

    def _stop_of(self, finish: Finish) -> Json:
        completion = self._job.completions[0]
        reason = "tool_use" if finish.reason == "tool_calls" else "end_turn"
        if completion.stop_string is not None:
            reason = "stop_sequence"
        elif finish.reason == "length":
            is_early = len(completion.token_ids) < self._note.max_tokens
            reason = "model_context_window_exceeded" if is_early else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": completion.stop_string}

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._job.request.model.target.name,
            "content": content,
            **self._stop,
            "usage": usage,
        }

    def _usage(self) -> Json:
        prompt, cached, output = self._job.usage()
        usage = _input_usage(prompt, cached) | {"output_tokens": output}
        if not self._note.reading.inline:
            thought = self._job.outputs[0].reasoning_tokens
            usage["output_tokens_details"] = {"thinking_tokens": thought}
        return usage

    def _summary(self) -> Json:
        summary = self._job.summary(0)
        if not self._note.lists_tokens:
            return summary
        return {**summary, "tokens": [token._asdict() for token in self._tokens]}


def _input_usage(prompt: int, cached: int) -> Json:
    """The three counts add up to the prompt."""
    return {
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
    }
