"""Fits a request's parameters to a model: its sampling defaults, and its tokens."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from sdcp.errors import SdcpError
from sdcp.frontend.params import BadParameter, Fallback, Params
from sdcp.frontend.prompts import in_slices
from sdcp.models import Tokenizer
from sdcp.protocol.codes import Rule
from sdcp.router.request import Target


def fit(
    params: Params,
    tokenizer: Tokenizer,
    defaults: Mapping[str, float],
    target: Target | None = None,
) -> Params:
    """Applies the model's defaults, and turns text into tokens. A second call does nothing.

    A prediction is cut to the context of the `target`.
    """
    changes: dict[str, Any] = {
        name: value
        for name, value in defaults.items()
        if isinstance(getattr(params, name), Fallback)
    }
    if params.speculation.rule == Rule.GREEDY:  # which takes no temperature but 0
        changes.pop("temperature", None)
    if any(isinstance(word, str) for word in params.bad_words):
        words = {tokens for word in params.bad_words for tokens in _spellings(word, tokenizer)}
        changes["bad_words"] = sorted(words)
    context, vocab = (target.context, target.vocab) if target else (None, tokenizer.size)
    if params.prediction and isinstance(params.prediction, str):
        tokens = (token for token in _predicted(params.prediction, tokenizer) if token < vocab)
        changes["prediction"] = [*islice(tokens, context)]
    elif context is not None and len(params.prediction) > context:
        changes["prediction"] = params.prediction[:context]
    return replace(params, **changes) if changes else params


def check_vocabulary(params: Params, vocab: int) -> None:
    """Refuses token ids that the model does not have."""
    for name in ("allowed_token_ids", "prediction"):
        tokens = getattr(params, name)
        if tokens and not isinstance(tokens, str) and (token := max(tokens)) >= vocab:
            raise BadParameter(name, f"holds token {token}, but ids end at {vocab - 1}")


def stop_tokens(params: Params, tokenizer: Tokenizer, turn_ends: Sequence[int]) -> tuple[int, ...]:
    own = () if params.ignore_eos else dict.fromkeys((*tokenizer.stop_tokens, *turn_ends))
    return (*own, *params.stop_token_ids)


def check_bans(params: Params, stops: Sequence[int], constrained: bool) -> None:
    """Refuses fitted parameters under which no answer could begin, or no constrained one end."""
    if params.allowed_token_ids is None:
        return
    allowed = set(params.allowed_token_ids)
    if not allowed.isdisjoint(stops):  # bad words do not ban these
        return
    if constrained:
        raise BadParameter("allowed_token_ids", "leaves constrained output no token to end with")
    if allowed <= {word[0] for word in params.bad_words if len(word) == 1}:
        raise BadParameter("bad_words", "bans every token of allowed_token_ids")


def _predicted(text: str, tokenizer: Tokenizer) -> Iterator[int]:
    """A prediction's tokens, as far as it has any. It is only a hint, so nothing is refused."""
    with suppress(SdcpError):
        for tokens in in_slices(text.encode(errors="replace").decode(), tokenizer):
            yield from tokens


def _spellings(word: str | Sequence[int], tokenizer: Tokenizer) -> Iterator[tuple[int, ...]]:
    """A word's tokens at the start of a text, after a space, and after other text."""
    if not isinstance(word, str):
        yield tuple(word)
        return
    bare = word.lstrip(" ") or word
    for text in (bare, " " + bare):
        try:
            tokens = tokenizer.encode(text, False)
        except SdcpError as error:
            raise BadParameter("bad_words", f"has a word that cannot be used: {error}") from None
        if not tokens:
            raise BadParameter("bad_words", f"has {word!r}, for which the model has no token")
        yield tuple(tokens)
    # SentencePiece puts a space before a text, but none after a line break.
    before, tokens = (tokenizer.encode(text, False) for text in ("\n", "\n" + bare))
    if tokens[: len(before)] == before != tokens:
        yield tuple(tokens[len(before) :])
