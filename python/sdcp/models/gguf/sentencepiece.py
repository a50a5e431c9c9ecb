"""Tokenizes with a SentencePiece vocabulary, which has scores in place of a list of merges.

Of neighbours that together are a token, those with the best score merge first, and of equals the
leftmost. The `tokenizers` package ranks merges strictly, so it differs where scores are equal: in
Llama's runs of spaces, and everywhere in a file that was converted from a tokenizer.json.
"""

import heapq
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

SPACE = "\u2581"  # how the vocabulary writes a space

_CACHED_WORDS = 1 << 14
_CACHED_CHARS = 64


class SentencePiece:
    """Encodes text that has no special tokens in it."""

    def __init__(self, ids: Mapping[str, int], scores: Sequence[float], space_prefix: bool) -> None:
        self._ids, self._scores = ids, scores
        self._prefix = SPACE if space_prefix else ""
        # Words can be merged one by one, and remembered, if no token reaches into the next.
        spanning = any(SPACE in piece.lstrip(SPACE) for piece in ids)
        self._words = re.compile("(?s).+" if spanning else f"{SPACE}*[^{SPACE}]+|{SPACE}+")
        self._cached = lru_cache(_CACHED_WORDS)(self._encode_word)

    def __call__(self, text: str) -> list[int]:
        tokens = []
        for word in self._words.findall(self._prefix + text.replace(" ", SPACE)):
            tokens += self._cached(word) if len(word) <= _CACHED_CHARS else self._encode_word(word)
        return tokens

    def _encode_word(self, word: str) -> list[int]:
        tokens = []
        for piece in self._merge(word):
            if piece in self._ids:
                tokens.append(self._ids[piece])
            else:
                tokens += [self._byte(byte) for byte in piece.encode()]
        return tokens

    def _byte(self, byte: int) -> int:
        if (token := self._ids.get(f"<0x{byte:02X}>")) is None:
            raise ValueError(f"the vocabulary has no token for the byte 0x{byte:02X}")
        return token

    def _merge(self, word: str) -> list[str]:
        # A piece is known by its start. One that was merged into the piece before it has no end.
        ends = dict(zip(range(len(word)), range(1, len(word) + 1), strict=True))
        before = list(range(-1, len(word)))  # the start of the piece that ends at each position
        queue: list[tuple[float, int, int, int]] = []

        def offer(start: int, middle: int) -> None:
            if start >= 0 and middle < len(word):
                token = self._ids.get(word[start : ends[middle]])
                if token is not None:
                    heapq.heappush(queue, (-self._scores[token], start, middle, ends[middle]))

        for start in range(len(word)):
            offer(start, start + 1)
        while queue:
            _, start, middle, end = heapq.heappop(queue)
            if ends.get(start) == middle and ends.get(middle) == end:
                ends[start], before[end] = ends.pop(middle), start
                offer(before[start], start)
                offer(start, end)
        return [word[start:end] for start, end in ends.items()]
