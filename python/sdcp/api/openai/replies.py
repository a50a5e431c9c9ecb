"""Writes a job's output as OpenAI's chunks or as one completion object. No I/O."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from starlette.responses import Response

from sdcp.api.http.responses import LargeJson, LazyArray, json_response
from sdcp.api.http.sse import frame
from sdcp.api.openai import errors
from sdcp.api.openai.schema import ChatBody, Generate
from sdcp.frontend.completion import Delta, Logprob
from sdcp.frontend.events import CallArguments, CallStart, Event, Finish, Reasoning, Text
from sdcp.frontend.jobs import Job
from sdcp.frontend.request import Json

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in
_AT_ONCE = 2048  # tokens and their alternatives; a reply with more is written in chunks

_Token = tuple[int, str, str | None]  # its id, text and origin
_Speller = Callable[[list[Logprob]], list[Any]]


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
        self._tokens: list[list[_Token]] = [[] for _ in job.completions]
        self._offsets = [0] * len(job.completions)  # in characters, for text logprobs

    def opening(self, index: int) -> list[Json]:
        return []

    def encode(self, index: int, delta: Delta, events: list[Event]) -> list[Json]:
        extra = {} if delta.finish_reason is None else self._summary(index)
        if self._body.sdcp.tokens:
            extra["tokens"] = _described(_tokens(delta))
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
        self._events[index] += events
        if self._body.sdcp.tokens:
            self._tokens[index] += _tokens(delta)

    def whole(self) -> Response:
        choices = [
            {
                "index": index,
                **self._output(events, whole=True),
                "logprobs": self._all_logprobs(index),
                "finish_reason": _finish_reason(events),
                "sdcp": self._summary(index) | self._all_tokens(index),
            }
            for index, events in enumerate(self._events)
        ]
        document = self._chunk(choices) | {"object": self.kind, "usage": self._usage()}
        entries = self._job.usage()[2] * (1 + (self._job.request.params.logprobs or 0))
        headers = {"x-request-id": self.id}
        if entries > _AT_ONCE:
            return LargeJson(document, headers)
        return json_response(document, headers=headers)

    def _all_logprobs(self, index: int) -> Json | None:
        if self._job.request.params.logprobs is None:
            return None
        spellers = self._spellers(index).items()
        return {key: LazyArray(map(spell, self._job.logprobs(index))) for key, spell in spellers}

    def _all_tokens(self, index: int) -> Json:
        tokens = self._tokens[index]
        batches = (_described(tokens[at : at + _AT_ONCE]) for at in range(0, len(tokens), _AT_ONCE))
        return {"tokens": LazyArray(batches)} if self._body.sdcp.tokens else {}

    def _spell(self, index: int, logprobs: list[Logprob]) -> Json:
        return {key: spell(logprobs) for key, spell in self._spellers(index).items()}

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
        details = {}
        if (reading := self._job.request.reading) is not None and not reading.inline:
            details["reasoning_tokens"] = sum(each.reasoning_tokens for each in self._job.outputs)
        if len(tallies) == len(self._job.completions):
            details |= {
                "accepted_prediction_tokens": sum(t.accepted for t in tallies),
                "rejected_prediction_tokens": sum(t.drafted - t.accepted for t in tallies),
            }
        return usage | {"completion_tokens_details": details} if details else usage

    @abstractmethod
    def _output(self, events: list[Event], whole: bool) -> Json:
        """The members that hold a choice's output in a chunk, or in a `whole` completion object."""

    @abstractmethod
    def _spellers(self, index: int) -> dict[str, _Speller]:
        """For each member of a `logprobs` object, what gives its entries for some more tokens."""


class _ChatReply(Reply):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int) -> list[Json]:
        choice = {"index": index, "delta": {"role": "assistant", "content": ""}}
        return [self._chunk([choice | {"logprobs": None, "finish_reason": None}])]

    def _output(self, events: list[Event], whole: bool) -> Json:
        text, calls = _text(events), _calls(events)
        thought = "".join([event.text for event in events if isinstance(event, Reasoning)])
        # vLLM has the first name, and llama-server the second.
        reasoning = {"reasoning": thought, "reasoning_content": thought} if thought else {}
        if whole:
            message: Json = {"role": "assistant", "content": text, "refusal": None, **reasoning}
            if calls:
                message |= {"content": text or None, "tool_calls": [*calls.values()]}
            return {"message": message}
        delta: Json = {**reasoning}
        if text or not (thought or self._job.request.tools.names):
            delta["content"] = text
        if calls:
            delta["tool_calls"] = [{"index": number, **call} for number, call in calls.items()]
        return {"delta": delta}

    def _spellers(self, index: int) -> dict[str, _Speller]:
        return {"content": self._content}

    def _content(self, logprobs: list[Logprob]) -> list[Json]:
        return [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in top]}
            for token, logprob, top in logprobs
        ]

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

    def _spellers(self, index: int) -> dict[str, _Speller]:
        return {
            "tokens": lambda logprobs: [self._name(entry.token) for entry in logprobs],
            "token_logprobs": lambda logprobs: [_finite(entry.logprob) for entry in logprobs],
            "top_logprobs": lambda logprobs: [
                {self._name(other): _finite(value) for other, value in [*top, (token, logprob)]}
                for token, logprob, top in logprobs
            ],
            "text_offset": lambda logprobs: self._text_offsets(index, logprobs),
        }

    def _text_offsets(self, index: int, logprobs: list[Logprob]) -> list[int]:
        offsets = []
        for entry in logprobs:
            offsets.append(self._offsets[index])
            if self._tokenizer.is_text(entry.token):
                # Counts the bytes that begin a character.
                data = self._tokenizer.token_bytes(entry.token)
                self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in data)
        return offsets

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


def _tokens(delta: Delta) -> list[_Token]:
    origins = delta.origins if delta.origins else (None,) * len(delta.token_ids)
    return list(zip(delta.token_ids, delta.pieces, origins, strict=True))


def _described(tokens: list[_Token]) -> list[Json]:
    return [{"id": token, "text": text, "origin": origin} for token, text, origin in tokens]
