"""Writes a job's output as OpenAI's chunks or as one completion object. No I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import ClassVar

from starlette.responses import Response

from sdcp.api.http.responses import LargeJson, json_response
from sdcp.api.http.sse import LargeEvent, frame
from sdcp.api.openai import errors
from sdcp.api.openai.logprobs import Span, chat_entry, lazily, prompt_logprobs, text_logprobs
from sdcp.api.openai.schema import ChatBody, Generate, TextBody
from sdcp.frontend.alignment import Scored
from sdcp.frontend.completion import Delta, ListedToken, listed_tokens, read_logprob
from sdcp.frontend.echo import MAX_SPELT_BYTES, Echo, Offsets, echo_of, spelt_bytes
from sdcp.frontend.events import CallArguments, CallStart, Event, Finish, Reasoning, Text
from sdcp.frontend.jobs import Job
from sdcp.frontend.params import BadParameter
from sdcp.frontend.prepare import PreparedRequest
from sdcp.frontend.request import Json
from sdcp.models import TextStream

_AT_ONCE = 2048  # tokens and their alternatives; a reply with more is written in chunks


def reply_to(job: Job, body: Generate, created: int, echoes: Sequence[Echo] = ()) -> "Reply":
    """`echoes` has one for each prompt, if the body asks for them."""
    if isinstance(body, ChatBody):
        return _ChatReply(job, body, created)
    return _TextReply(job, body, created, echoes)


def echoes_of(request: PreparedRequest, body: TextBody) -> list[Echo]:
    """The text of each prompt. It blocks."""
    added, tokenizer = body.add_special_tokens is not False, request.model.tokenizer
    # A resumed response has only the tokens.
    known = len(body.prompt) == len(request.prompts) and not body.truncate_prompt_tokens
    sent = body.prompt if known else request.prompts
    if request.n * spelt_bytes(tokenizer, chain(*request.prompts)) > MAX_SPELT_BYTES:
        raise BadParameter("echo", f"may give at most {MAX_SPELT_BYTES} bytes over all choices")
    return [
        echo_of(tokenizer, prompt, added, text if isinstance(text, str) else "")
        for prompt, text in zip(request.prompts, sent, strict=True)
    ]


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
        self._alternatives = job.request.params.logprobs
        # For each choice:
        self._events: list[list[Event]] = [[] for _ in job.completions]
        self._tokens: list[list[ListedToken]] = [[] for _ in job.completions]
        self._counts = [0] * len(job.completions)  # of the tokens that have been streamed
        if not body.skip_special_tokens:
            for completion, output in zip(job.completions, job.outputs, strict=True):
                completion.show_special(output.show_special())

    def opening(self, index: int) -> list[Json]:
        return []

    def encode(self, index: int, delta: Delta, events: list[Event]) -> list[Json]:
        """The finish reason gets an event of its own, since some clients stop reading at it."""
        if not (delta.token_ids or delta.finish_reason):
            return []
        start, reason = self._counts[index], _finish_reason(events)
        self._counts[index] += len(delta.token_ids)
        output, chunks = events[:-1] if reason else events, []
        members = self._streamed(index, start, output)
        if self._body.return_token_ids and delta.token_ids:
            members["token_ids"] = delta.token_ids
        if self._body.sdcp.tokens and delta.token_ids:
            members["sdcp"] = {"tokens": [*map(ListedToken._asdict, listed_tokens(delta))]}
        if output or members:
            chunk = self._event(index, self._output(index, output, whole=False) | members)
            chunks.append(chunk if start else LargeEvent(chunk))  # the first may hold the prompt
        if reason:
            summary: Json = self._job.summary(index) | (
                {"tokens": []} if self._body.sdcp.tokens else {}
            )
            last = {"finish_reason": reason, "logprobs": self._no_logprobs(), "sdcp": summary}
            chunks.append(self._event(index, self._output(index, [], whole=False) | last))
        return chunks

    def closing(self) -> list[Json]:
        wanted = self._body.stream_options.include_usage
        return [self._chunk([]) | {"usage": self._usage()}] if wanted else []

    def trailer(self, error: Exception | None) -> bytes:
        report = b"" if error is None else frame(errors.document(errors.refusal(error)))
        return report + b"data: [DONE]\n\n"

    async def keep(self, index: int, delta: Delta, events: list[Event]) -> None:
        self._events[index] += events
        if self._body.sdcp.tokens:
            self._tokens[index] += listed_tokens(delta)

    def whole(self) -> Response:
        choices = [*map(self._whole_choice, range(len(self._events)))]
        document = self._chunk(choices) | {"object": self.kind, "usage": self._usage()}
        (prompt, _, output), request = self._job.usage(), self._job.request
        entries = output * (1 + (self._alternatives or 0))
        if request.params.prompt_logprobs is not None or self._body.return_token_ids:
            entries += request.n * prompt * (1 + (request.params.prompt_logprobs or 0))
        headers = {"x-request-id": self.id}
        if entries > _AT_ONCE:
            return LargeJson(self._with_prompts(document), headers)
        return json_response(self._with_prompts(document), headers=headers)

    def _whole_choice(self, index: int) -> Json:
        choice = {
            "index": index,
            **self._output(index, self._events[index], whole=True),
            "logprobs": None if self._alternatives is None else self._all_logprobs(index),
            "finish_reason": _finish_reason(self._events[index]),
            "sdcp": (summary := self._job.summary(index)),
        }
        if self._body.sdcp.tokens:
            summary["tokens"] = lazily(map(ListedToken._asdict, self._tokens[index]), _AT_ONCE)
        if self._body.return_token_ids:
            choice["token_ids"] = lazily(self._job.completions[index].token_ids, _AT_ONCE)
        return choice

    def _prompt(self, index: int) -> list[int]:
        return self._job.request.prompts[index // self._job.request.n]

    def _about_prompt(self, index: int) -> Json:
        """The members that vLLM adds about a choice's prompt, if they are asked for."""
        members: Json = {}
        if self._body.return_token_ids:
            members["prompt_token_ids"] = lazily(self._prompt(index), _AT_ONCE)
        if (count := self._body.prompt_logprobs) is not None and not self._body.stream:
            generation = self._job.completions[index].generation
            members["prompt_logprobs"] = prompt_logprobs(self._tokenizer, generation, count)
        return members

    def _entries(self, index: int, start: int, stop: int) -> list[bytes]:
        """The logprobs of some of a choice's tokens, as its session has them."""
        return self._job.completions[index].logprob_entries(start, stop)

    def _event(self, index: int, members: Json) -> Json:
        chunk = self._chunk([{"index": index, "logprobs": None, "finish_reason": None} | members])
        options = self._body.stream_options
        if options.include_usage and options.continuous_usage_stats:  # of this choice, as in vLLM
            prompt, output = len(self._prompt(index)), self._counts[index]
            counts = {"prompt_tokens": prompt, "completion_tokens": output}
            chunk["usage"] = counts | {"total_tokens": prompt + output}
        return chunk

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
    def _output(self, index: int, events: list[Event], whole: bool) -> Json:
        """The members that hold a choice's output in a chunk, or in a `whole` completion object."""

    @abstractmethod
    def _streamed(self, index: int, start: int, events: list[Event]) -> Json:
        """The further members of the event for a choice's tokens from `start` on."""

    def _no_logprobs(self) -> Json | None:
        """The `logprobs` of an event without tokens."""
        return None

    @abstractmethod
    def _all_logprobs(self, index: int) -> Json: ...

    @abstractmethod
    def _with_prompts(self, document: Json) -> Json:
        """Puts `_about_prompt` in its place in a completion object."""


class _ChatReply(Reply):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, body: Generate, created: int) -> None:
        super().__init__(job, body, created)
        # Without their logprobs, which the session has in a tenth of the memory.
        self._shares: list[list[tuple[int, str, bytes]]] = [[] for _ in job.completions]
        if self._alternatives is not None:
            for output in job.outputs:
                output.align()

    def opening(self, index: int) -> list[Json]:
        chunk = self._event(index, {"delta": {"role": "assistant", "content": ""}})
        return [chunk if index else chunk | self._about_prompt(0)]

    async def keep(self, index: int, delta: Delta, events: list[Event]) -> None:
        await super().keep(index, delta, events)
        self._shares[index] += (share[:3] for share in self._job.outputs[index].scored)

    def _output(self, index: int, events: list[Event], whole: bool) -> Json:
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

    def _streamed(self, index: int, start: int, events: list[Event]) -> Json:
        shares = self._job.outputs[index].scored
        return {"logprobs": self._logprobs(shares)} if shares else {}

    def _all_logprobs(self, index: int) -> Json:
        return self._logprobs(
            Scored(at, text, data, read_logprob(*self._entries(index, at, at + 1)))
            for at, text, data in self._shares[index]
        )

    def _logprobs(self, shares: Iterable[Scored]) -> Json:
        entries = (chat_entry(self._tokenizer, share) for share in shares)
        return {"content": lazily(entries), "refusal": None}

    def _with_prompts(self, document: Json) -> Json:
        return document | self._about_prompt(0)


class _TextReply(Reply):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, body: Generate, created: int, echoes: Sequence[Echo]) -> None:
        super().__init__(job, body, created)
        self._echoes = echoes
        self._counters: dict[int, Offsets] = {}
        self._offsets: list[list[int]] = [[] for _ in job.completions]  # of the kept tokens

    async def keep(self, index: int, delta: Delta, events: list[Event]) -> None:
        await super().keep(index, delta, events)
        if self._alternatives is not None:
            self._offsets[index] += self._count(index, delta.token_ids)

    def _echo(self, index: int) -> Echo:
        return self._echoes[index // self._job.request.n] if self._echoes else Echo("", ())

    def _output(self, index: int, events: list[Event], whole: bool) -> Json:
        return {"text": (self._echo(index).text if whole else "") + _text(events)}

    def _streamed(self, index: int, start: int, events: list[Event]) -> Json:
        members = {} if start else self._about_prompt(index)
        if self._echoes and not start:
            members["text"] = self._output(index, events, whole=True)["text"]
        tokens = self._job.completions[index].token_ids[start : self._counts[index]]
        if self._alternatives is not None and (tokens or "text" in members):
            members["logprobs"] = self._logprobs(index, start, self._count(index, tokens))
        return members

    def _all_logprobs(self, index: int) -> Json:
        return self._logprobs(index, 0, self._offsets[index])

    def _no_logprobs(self) -> Json | None:
        """Empty lists if they were asked for, since clients read those of every event."""
        return None if self._alternatives is None else text_logprobs(self._tokenizer, [], 0)

    def _logprobs(self, index: int, start: int, offsets: list[int]) -> Json:
        """Those of the tokens from `start` on that have these offsets, after any of an echo."""
        completion, stop = self._job.completions[index], start + len(offsets)
        spans = [Span(completion.token_ids[start:stop], self._entries(index, start, stop), offsets)]
        if self._echoes and not start:
            prompt, places = self._prompt(index), self._echo(index).offsets
            first = next((at for at, t in enumerate(prompt) if self._tokenizer.is_text(t)), 0)
            entries = [None, *completion.generation.prompt_logprobs]
            spans.insert(0, Span(prompt, entries, places, -1 if places[first] else first))
        return text_logprobs(self._tokenizer, spans, self._alternatives or 0)

    def _count(self, index: int, tokens: list[int]) -> list[int]:
        """The offsets of a choice's next tokens."""
        if index not in self._counters:
            stream = TextStream(self._tokenizer, self._prompt(index))
            stream.shown = () if self._body.skip_special_tokens else self._tokenizer.special
            self._counters[index] = Offsets(stream, len(self._echo(index).text))
        return [self._counters[index].push(token)[0] for token in tokens]

    def _with_prompts(self, document: Json) -> Json:
        for index, choice in enumerate(document["choices"]):
            choice |= self._about_prompt(index)
        return document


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
