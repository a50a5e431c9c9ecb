"""A prompt as text again, and the places of tokens in a text."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sdcp.models import TextStream, Tokenizer

MAX_SPELT_BYTES = 8 << 20  # of the text that one reply makes of a client's tokens


def spelt_bytes(tokenizer: Tokenizer, tokens: Iterable[int]) -> int:
    return sum(
        len(tokenizer.token_bytes(token)) * count for token, count in Counter(tokens).items()
    )


class Offsets:
    """Counts the characters before each token. One inside a character is at that character."""

    def __init__(self, stream: TextStream, start: int = 0) -> None:
        self._stream = stream  # which has no stop strings
        self._chars = start

    def push(self, token: int) -> tuple[int, str]:
        """The next token's offset, and the text that it completes."""
        data, start = self._stream.spell(token), self._chars
        self._chars += len(text := self._stream.push(token))
        # The text may begin with a character that earlier tokens left unfinished.
        own = data.decode(errors="ignore")
        return self._chars - len(own) if own and own.encode() == data else start, text


class Echo(NamedTuple):
    """A prompt's text, and the offset of each of its tokens."""

    text: str
    offsets: Sequence[int]


def echo_of(tokenizer: Tokenizer, prompt: Sequence[int], added: bool, sent: str = "") -> Echo:
    """Shows special tokens, but for those that were `added` around the text. It blocks.

    The text is what the client `sent`, if that is known: a tokenizer may have normalized it.
    """
    before, after = tokenizer.around if added else ([], [])
    first = len(before) if prompt[: len(before)] == before else 0
    last = len(prompt) - (len(after) if prompt[len(prompt) - len(after) :] == after else 0)
    stream = TextStream(tokenizer, ())
    counter, offsets, texts = Offsets(stream), array("I"), []
    for at, token in enumerate(prompt):
        stream.shown = tokenizer.special if first <= at < last else ()
        offset, text = counter.push(token)
        offsets.append(offset)
        texts.append(text)
    text = "".join(texts)
    if not sent or sent == text:
        return Echo(text, offsets)
    return Echo(sent, _places_in(sent, offsets, texts))


def _places_in(sent: str, offsets: Sequence[int], texts: Sequence[str]) -> Sequence[int]:
    """Moves offsets past each space that a tokenizer has added before a token, or has dropped."""
    moved, place, shift = array("I"), 0, 0  # `sent` is ahead of the tokens' text by `shift`
    for offset, text in zip(offsets, texts, strict=True):
        moved.append(max(0, min(offset + shift, len(sent))))
        if not sent.startswith(text, place + shift):
            if text.startswith(" ") and sent.startswith(text[1:], place + shift):
                shift -= 1
            elif sent.startswith(f" {text}", place + shift):
                shift += 1
        place += len(text)
    return moved
