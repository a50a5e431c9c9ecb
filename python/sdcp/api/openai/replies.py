"""The documents that the two completion routes send back. No I/O."""

from collections.abc import Sequence
from typing import Any, ClassVar

from sdcp.frontend.completion import Completion, Delta, Logprob
from sdcp.frontend.prepare import PreparedRequest

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in


class Reply:
    """Takes each choice's deltas, and gives stream events or, at the end, the whole document."""

    prefix: ClassVar[str]
    kind: ClassVar[str]
    event_kind: ClassVar[str]

    def __init__(
        self, order: PreparedRequest, completions: Sequence[Completion], created: int
    ) -> None:
        self.id = f"{self.prefix}-{completions[0].id}"
        self.order = order
        self.completions = completions
        self._created = created
        self._logprobs: list[Json] = [{} for _ in completions]
        self._tokens: list[list[Json]] = [[] for _ in completions]

    def opening(self) -> list[Json]:
        """The events that go out before any token."""
        return []

    def event(self, index: int, delta: Delta) -> Json | None:
        """None if the delta has nothing to show."""
        part, shows = self._part(index, delta)
        choice = {
            "index": index,
            **part,
            "logprobs": self._spell(index, delta.logprobs) if delta.logprobs else None,
            "finish_reason": delta.finish_reason and self._finish_reason(index),
        }
        extra = {} if delta.finish_reason is None else self._summary(index)
        if self.order.body.sdcp.tokens:
            extra["tokens"] = _tokens(delta)
        if extra:
            choice["sdcp"] = extra
        return self._event([choice]) if shows or delta.logprobs or extra else None

    def closing(self) -> list[Json]:
        if not self.order.body.stream_options.include_usage:
            return []
        return [self._event([]) | {"usage": self._usage()}]

    def keep(self, index: int, delta: Delta) -> None:
        """Spells logprobs as they come, since a long answer's would hold up the loop at its end."""
        self._part(index, delta)
        if delta.logprobs is not None:
            for key, entries in self._spell(index, delta.logprobs).items():
                self._logprobs[index].setdefault(key, []).extend(entries)
        if self.order.body.sdcp.tokens:
            self._tokens[index] += _tokens(delta)

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                **self._whole(index),
                "logprobs": self._logprobs[index] or None,
                "finish_reason": self._finish_reason(index),
                "sdcp": self._summary(index)
                | ({"tokens": self._tokens[index]} if self.order.body.sdcp.tokens else {}),
            }
            for index in range(len(self.completions))
        ]
        return self._event(choices) | {"object": self.kind, "usage": self._usage()}

    def _event(self, choices: list[Json]) -> Json:
        event: Json = {
            "id": self.id,
            "object": self.event_kind,
            "created": self._created,
            "model": self.order.model.target.name,
            "choices": choices,
        }
        if self.order.body.stream_options.include_usage:
            event["usage"] = None
        return event

    def _summary(self, index: int) -> Json:
        completion = self.completions[index]
        tally = completion.tally
        counts = {} if tally is None else tally._asdict()
        return {"session": completion.id, "rule": completion.rule, **counts}

    def _usage(self) -> Json:
        prompt = sum(map(len, self.order.prompts))
        output = sum(len(completion.token_ids) for completion in self.completions)
        # A prompt counts once, however many choices it has.
        n = self.order.body.n
        choices = [self.completions[at : at + n] for at in range(0, len(self.completions), n)]
        cached = sum(min(choice.cached_tokens for choice in group) for group in choices)
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        tallies = [tally for c in self.completions if (tally := c.tally) is not None]
        if len(tallies) == len(self.completions):
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": sum(t.accepted for t in tallies),
                "rejected_prediction_tokens": sum(t.drafted - t.accepted for t in tallies),
            }
        return usage

    def _bytes(self, token: int) -> bytes:
        return self.order.model.tokenizer.token_bytes(token)

    def _finish_reason(self, index: int) -> str | None:
        return self.completions[index].finish_reason

    def _part(self, index: int, delta: Delta) -> tuple[Json, bool]:
        """A choice's members in an event, and whether they show anything. Sees every delta."""
        raise NotImplementedError

    def _whole(self, index: int) -> Json:
        raise NotImplementedError

    def _spell(self, index: int, logprobs: list[Logprob]) -> Json:
        """Every member is a list with an entry for each token."""
        raise NotImplementedError


class ChatReply(Reply):
    prefix, kind, event_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, order: PreparedRequest, completions: Sequence[Completion], created: int
    ) -> None:
        super().__init__(order, completions, created)
        offer, tokenizer = order.body.offer(), order.model.tokenizer
        self._calls = [offer.calls(tokenizer, each.id) for each in completions if offer]

    def opening(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [
            self._event([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}])
            for index in range(len(self.completions))
        ]

    def _finish_reason(self, index: int) -> str | None:
        reason = super()._finish_reason(index)
        return "tool_calls" if reason == "stop" and self._calls and self._calls[index] else reason

    def _part(self, index: int, delta: Delta) -> tuple[Json, bool]:
        if not self._calls:
            return {"delta": {"content": delta.text}}, bool(delta.text)
        shown = self._calls[index].take(delta)
        return {"delta": shown}, bool(shown)

    def _whole(self, index: int) -> Json:
        said = self._calls[index].message() if self._calls else {}
        text = self.completions[index].text
        return {"message": {"role": "assistant", "content": text, "refusal": None} | said}

    def _spell(self, index: int, logprobs: list[Logprob]) -> Json:
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in top]}
            for token, logprob, top in logprobs
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._bytes(token)
        return {
            "token": data.decode(errors="replace"),
            "logprob": _finite(logprob),
            "bytes": list(data),
        }


class TextReply(Reply):
    prefix, kind, event_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, order: PreparedRequest, completions: Sequence[Completion], created: int
    ) -> None:
        super().__init__(order, completions, created)
        self._offsets = [0] * len(completions)

    def _part(self, index: int, delta: Delta) -> tuple[Json, bool]:
        return {"text": delta.text}, bool(delta.text)

    def _whole(self, index: int) -> Json:
        return {"text": self.completions[index].text}

    def _spell(self, index: int, logprobs: list[Logprob]) -> Json:
        offsets = []
        for entry in logprobs:
            offsets.append(self._offsets[index])
            if self.order.model.tokenizer.is_text(entry.token):
                # Counts the bytes that begin a character.
                self._offsets[index] += sum(b & 0xC0 != 0x80 for b in self._bytes(entry.token))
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
        """Names are keys here, so parts of characters must not all become U+FFFD."""
        data = self._bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _tokens(delta: Delta) -> list[Json]:
    origins = delta.origins if delta.origins else (None,) * len(delta.token_ids)
    return [
        {"id": token, "text": text, "origin": origin}
        for token, text, origin in zip(delta.token_ids, delta.pieces, origins, strict=True)
    ]
