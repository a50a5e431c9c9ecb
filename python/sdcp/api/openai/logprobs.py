"""Writes logprobs in the shapes of OpenAI's and vLLM's replies. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from sdcp.api.http.responses import LazyArray
from sdcp.frontend.alignment import Scored
from sdcp.frontend.completion import Logprob, read_logprob
from sdcp.frontend.request import Json
from sdcp.models import Tokenizer
from sdcp.router.generation import Generation

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in
_BATCH = 32


def lazily(items: Iterable[Any], size: int = _BATCH) -> LazyArray:
    rest = iter(items)
    return LazyArray(iter(lambda: [*islice(rest, size)], []))


def chat_entry(tokenizer: Tokenizer, share: Scored) -> Json:
    """An entry of a chat's `logprobs.content`."""
    others = [(tokenizer.token_bytes(token), value) for token, value in share.logprob.top]
    top = [_entry(data.decode(errors="replace"), data, value) for data, value in others]
    return _entry(share.text, share.data, share.logprob.logprob) | {"top_logprobs": top}


def _entry(text: str, data: bytes, logprob: float) -> Json:
    return {"token": text, "logprob": _finite(logprob), "bytes": list(data)}


class Span(NamedTuple):
    """Consecutive tokens of a text completion. Each part can be iterated again and again."""

    tokens: Sequence[int]
    entries: Sequence[bytes | None]  # for `read_logprob`; None for a prompt's first token
    offsets: Sequence[int]
    first: int = -1  # the place of the token that begins the text, if it is here


def text_logprobs(tokenizer: Tokenizer, spans: Sequence[Span], alternatives: int) -> Json:
    """A text completion's `logprobs`."""

    def names() -> Iterator[str]:
        for span in spans:
            for at, token in enumerate(span.tokens):
                yield _name(tokenizer, token, at == span.first)

    def logprobs() -> Iterator[tuple[Logprob | None, bool]]:
        for span in spans:
            for at, entry in enumerate(span.entries):
                yield None if entry is None else read_logprob(entry), at == span.first

    def top(entry: Logprob, first: bool) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, value in (*entry.top[:alternatives], entry[:2]):
            named.setdefault(_name(tokenizer, token, first), _finite(value))  # the likelier stays
        return named

    return {
        "tokens": lazily(names()),
        "token_logprobs": lazily(each and _finite(each.logprob) for each, _ in logprobs()),
        "top_logprobs": lazily(each and top(each, first) for each, first in logprobs()),
        "text_offset": lazily(chain(*(span.offsets for span in spans))),
    }


def prompt_logprobs(tokenizer: Tokenizer, generation: Generation, alternatives: int) -> LazyArray:
    """vLLM's `prompt_logprobs`: null, and then each token and the likeliest, by their ids."""

    def ranked(entry: bytes, own_rank: int) -> Json:
        own = read_logprob(entry)
        found = {own.token: (own.logprob, own_rank)}
        found |= {t: (value, rank) for rank, (t, value) in enumerate(own.top[:alternatives], 1)}
        return {
            str(token): {
                "logprob": _finite(value),
                "rank": rank,
                "decoded_token": tokenizer.token_bytes(token).decode(errors="replace"),
            }
            for token, (value, rank) in found.items()
        }

    return lazily(chain([None], map(ranked, generation.prompt_logprobs, generation.prompt_ranks)))


def _name(tokenizer: Tokenizer, token: int, first: bool) -> str:
    """A token's text as a key. Parts of characters must differ, so none becomes U+FFFD."""
    data = tokenizer.token_bytes(token, first) or tokenizer.token_bytes(token)
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
