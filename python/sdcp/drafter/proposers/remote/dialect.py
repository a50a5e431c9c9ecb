"""What to ask a completions server, and what its answers mean in the target's tokens.

The OpenAI API takes ids but returns none, so each server has a way of its own to ask for them.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sdcp.drafter.proposers.remote.link import Failed, Link, Refused
from sdcp.models import Tokenizer

PROBE_TOKENS = 4

# Vocabularies differ in how they split digits, indentation and other scripts.
_PROBE = (
    "def naïve_sum(xs):\n\t\treturn 3141592653  # Привет, 世界\n\n"
    "The days of the week are Monday, Tuesday,"
)
_WAYS_TO_ASK: tuple[Mapping[str, object], ...] = (
    {"return_token_ids": True},  # vLLM
    {"logprobs": 1},  # llama-server
    {"sdcp": {"tokens": True}},
)
_CHARS_PER_TOKEN = 64
_NOT_COMPARED = re.compile(r"[\s\ufffd]+")
_BROKEN = re.compile(r"[\ufffd\ud800-\udfff]")


@dataclass(frozen=True)
class Dialect:
    """How one server takes a prompt and returns tokens: as ids, or as text."""

    tokenizer: Tokenizer
    model: str
    takes_ids: bool = False
    ask_for_ids: Mapping[str, object] | None = None

    def __str__(self) -> str:
        sent, got = ("ids" if each else "text" for each in (self.takes_ids, self.ask_for_ids))
        return f"it is sent {sent} and returns {got}"

    def request(self, tokens: Sequence[int], count: int) -> bytes:
        """A request's body. It is greedy, since no server can apply rule 192's noise."""
        prompt = tokens if self.takes_ids else self._spelled(tokens)
        members = {"model": self.model, "prompt": prompt, "max_tokens": count, "temperature": 0}
        return json.dumps({**members, **(self.ask_for_ids or {})}, separators=(",", ":")).encode()

    def read(self, reply: Any, count: int) -> tuple[list[int], bool]:
        """At most `count` tokens, and whether they are the server's own ids. Raises Failed."""
        choice = _at(reply, "choices", 0)
        text = _at(choice, "text")
        if not isinstance(text, str):
            raise Failed("the answer of /completions has no choices[0].text")
        text = text[: count * _CHARS_PER_TOKEN]
        ids = _ids(choice)[:count] if self.ask_for_ids else []
        # llama-server gives a character of several tokens just the last one's id.
        known = ids and all(
            type(token) is int and 0 <= token < self.tokenizer.size for token in ids
        )
        if known and _letters(self.tokenizer.decode(ids)) == _letters(text):
            return ids, True
        return self._encoded(_BROKEN.split(text, 1)[0])[:count], False

    def _spelled(self, tokens: Sequence[int]) -> str:
        """The text, with special tokens by name, except for a BOS, which the server adds."""
        if list(tokens[:1]) == self.tokenizer.encode("")[:1]:
            tokens = tokens[1:]
        parts = (self.tokenizer.token_bytes(token, not at) for at, token in enumerate(tokens))
        return b"".join(parts).decode(errors="replace")

    def _encoded(self, text: str) -> list[int]:
        tokenizer = self.tokenizer
        tokens = tokenizer.encode(text, special=False)
        if b"".join(map(tokenizer.token_bytes, tokens)) == text.encode():
            return tokens
        # SentencePiece puts a space before the start of a text, which this is not.
        lead = tokenizer.encode("\n", special=False)
        led = tokenizer.encode("\n" + text, special=False)
        return led[len(lead) :] if led[: len(lead)] == lead else tokens


async def discover(
    link: Link, tokenizer: Tokenizer, model: str | None, now: Callable[[], float]
) -> tuple[Dialect, float]:
    """Tries a fixed text, and also returns the time of the quickest answer to it.

    Ids are used only if the server seems to mean the same by them.
    """
    if model is None:
        model = _at(await link.call("models"), "data", 0, "id")
        if not isinstance(model, str) or len(model) > 4096:
            raise Failed("/models lists no model; set draft_server.model")
    probe = tokenizer.encode(_PROBE)
    times = []

    async def ask(dialect: Dialect) -> Any:
        began = now()
        reply = await link.call("completions", dialect.request(probe, PROBE_TOKENS))
        times.append(now() - began)
        return reply

    plain = Dialect(tokenizer, model)
    reply = await ask(plain)
    expected, _ = plain.read(reply, PROBE_TOKENS)
    counted = _at(reply, "usage", "prompt_tokens")
    if counted in (None, len(probe) - 1, len(probe), len(probe) + 1):  # give or take a BOS
        for way in (*_WAYS_TO_ASK, None):
            dialect = Dialect(tokenizer, model, True, way)
            with suppress(Refused):
                tokens, as_ids = dialect.read(await ask(dialect), PROBE_TOKENS)
                if as_ids or (way is None and tokens[:2] == expected[:2]):
                    return dialect, min(times)
    return plain, min(times)


def _ids(choice: Any) -> list[Any]:
    if isinstance(ids := _at(choice, "token_ids"), list):
        return ids
    entries = _at(choice, "sdcp", "tokens") or _at(choice, "logprobs", "content")
    return [_at(entry, "id") for entry in entries[:256]] if isinstance(entries, list) else []


def _at(value: Any, *steps: str | int) -> Any:
    try:
        for step in steps:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def _letters(text: str) -> str:
    """The text without what servers differ on: a leading space, and part of a character."""
    return _NOT_COMPARED.sub("", text)
