"""Writes a job's output as OpenAI's chunks or as one completion object. No I/O."""

from abc import ABC, abstractmethod
from typing import ClassVar

from sdcp.api.http.sse import frame
from sdcp.api.openai import errors
from sdcp.api.openai.schema import ChatBody, Generate
from sdcp.frontend.completion import Delta, Logprob
from sdcp.frontend.events import CallArguments, CallStart, Event, Finish, Text
from sdcp.frontend.jobs import Job
from sdcp.frontend.request import Json

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in


def reply_to(job: Job, body: Generate, created: int) -> "Reply":
    return (_ChatReply if isinstance(body, ChatBody) else _TextReply)(job, body, created)


def job_id(response_id: str) -> str:
    return response_id.partition("-")[2]


class Reply(ABC):
    """The response to one request: an `sse.Encoder`, or `keep` for each delta and then `whole`."""

    prefix: ClassVar[str]
    kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, job: Job, body: Generate, created: int) -> None:
        self.id = f"{self.prefix}-{job.id}"
        self._job = job
        self._body = body
        self._created = created
        self._tokenizer = job.request.model.tokenizer
        # For each choice:
        self._events: list[list[Event]] = [[] for _ in job.completions]
        self._logprobs: list[Json] = [{} for _ in job.completions]
        self._tokens: list[list[Json]] = [[] for _ in job.completions]
        self._offsets = [0] * len(job.completions)  # in characters, for text logprobs

    def opening(self, index: int) -> list[Json]:
        return []

    def encode(self, index: int, delta: Delta, events: list[Event]) -> list[Json]:
        extra = {} if delta.finish_reason is None else self._summary(index)
        if self._body.sdcp.tokens:
            extra["tokens"] = _tokens(delta)
        if not (events or delta.logprobs or extra):
            return []
        choice = {
            "index": index,
            **self._output(events, whole=False),
            "logprobs": self._spell(index, delta.logprobs) if delta.logprobs else None,
            "finish_reason": _finish_reason(events),
        }
        return [self._chunk([choice | {"sdcp": extra} if extra else choice])]

    def closing(self) -> list[Json]:
        wanted = self._body.stream_options.include_usage
        return [self._chunk([]) | {"usage": self._usage()}] if wanted else []

    def trailer(self, error: Exception | None) -> bytes:
        report = b"" if error is None else frame(errors.document(errors.refusal(error)))
        return report + b"data: [DONE]\n\n"

    async def keep(self, index: int, delta: Delta, events: list[Event]) -> None:
        """Formats logprobs as they come, since a long answer's would stall the loop at its end."""
        self._events[index] += events
        if delta.logprobs is not None:
            for key, entries in self._spell(index, delta.logprobs).items():
                self._logprobs[index].setdefault(key, []).extend(entries)
        if self._body.sdcp.tokens:
            self._tokens[index] += _tokens(delta)

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                **self._output(events, whole=True),
                "logprobs": self._logprobs[index] or None,
                "finish_reason": _finish_reason(events),
                "sdcp": self._summary(index)
                | ({"tokens": self._tokens[index]} if self._body.sdcp.tokens else {}),
            }
            for index, events in enumerate(self._events)
        ]
        return self._chunk(choices) | {"object": self.kind, "usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        chunk: Json = {
            "id": self.id,
            "object": self.chunk_kind,
            "created": self._created,
            "model": self._job.request.model.target.name,
            "choices": choices,
        }
        if self._body.stream_options.include_usage:
            chunk["usage"] = None
        return chunk

    def _summary(self, index: int) -> Json:
        completion = self._job.completions[index]
        tally, rule = completion.tally, int(completion.generation.contract["rule"])
        counts = {} if tally is None else tally._asdict()
        return {"session": completion.id, "rule": rule, **counts}

    def _usage(self) -> Json:
        prompt, cached, output = self._job.usage()
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        tallies = [tally for c in self._job.completions if (tally := c.tally) is not None]
        if len(tallies) == len(self._job.completions):
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": sum(t.accepted for t in tallies),
                "rejected_prediction_tokens": sum(t.drafted - t.accepted for t in tallies),
            }
        return usage

    @abstractmethod
    def _output(self, events: list[Event], whole: bool) -> Json:
        """The members that hold a choice's output in a chunk, or in a `whole` completion object."""

    @abstractmethod
    def _spell(self, index: int, logprobs: list[Logprob]) -> Json:
        """A `logprobs` object, of which every member is a list with an entry for each token."""


class _ChatReply(Reply):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int) -> list[Json]:
        choice = {"index": index, "delta": {"role": "assistant", "content": ""}}
        return [self._chunk([choice | {"logprobs": None, "finish_reason": None}])]

    def _output(self, events: list[Event], whole: bool) -> Json:
        text, calls = _text(events), _calls(events)
        if whole:
            message: Json = {"role": "assistant", "content": text, "refusal": None}
            if calls:
                message |= {"content": text or None, "tool_calls": [*calls.values()]}
            return {"message": message}
        delta: Json = {"content": text} if text or not self._job.request.tools.names else {}
        if calls:
            delta["tool_calls"] = [{"index": number, **call} for number, call in calls.items()]
        return {"delta": delta}

    def _spell(self, index: int, logprobs: list[Logprob]) -> Json:
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in top]}
            for token, logprob, top in logprobs
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {
            "token": data.decode(errors="replace"),
            "logprob": _finite(logprob),
            "bytes": list(data),
        }


class _TextReply(Reply):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _output(self, events: list[Event], whole: bool) -> Json:
        return {"text": _text(events)}

    def _spell(self, index: int, logprobs: list[Logprob]) -> Json:
        offsets = []
        for entry in logprobs:
            offsets.append(self._offsets[index])
            if self._tokenizer.is_text(entry.token):
                # Counts the bytes that begin a character.
                data = self._tokenizer.token_bytes(entry.token)
                self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in data)
        return {
            "tokens": [self._name(entry.token) for entry in logprobs],
            "token_logprobs": [_finite(entry.logprob) for entry in logprobs],
            "top_logprobs": [
                {self._name(other): _finite(value) for other, value in [*top, (token, logprob)]}
                for token, logprob, top in logprobs
            ],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        """A token's text as a key. Parts of characters must differ, so none becomes U+FFFD."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _text(events: list[Event]) -> str:
    return "".join([event.text for event in events if isinstance(event, Text)])


def _finish_reason(events: list[Event]) -> str | None:
    return last.reason if events and isinstance(last := events[-1], Finish) else None


def _calls(events: list[Event]) -> dict[int, Json]:
    """The calls by their numbers. One that began before these events has only its arguments."""
    calls: dict[int, Json] = {}
    for event in events:
        if isinstance(event, CallStart):
            call: Json = {"id": f"call_{event.id}", "type": "function"}
            calls[event.number] = call | {"function": {"name": event.name, "arguments": []}}
        elif isinstance(event, CallArguments):
            call = calls.setdefault(event.number, {"function": {"arguments": []}})
            call["function"]["arguments"].append(event.text)
    for call in calls.values():
        call["function"]["arguments"] = "".join(call["function"]["arguments"])
    return calls


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _tokens(delta: Delta) -> list[Json]:
    origins = delta.origins if delta.origins else (None,) * len(delta.token_ids)
    return [
        {"id": token, "text": text, "origin": origin}
        for token, text, origin in zip(delta.token_ids, delta.pieces, origins, strict=True)
    ]
