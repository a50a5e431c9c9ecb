"""Tokenizes a chat so that only its template can write the tokens that give it structure.

Those *guarded* tokens are the special ones, and the added tags that a template writes. Input that
spells one, or a part that the template could complete, gets a mark that no input can guess. The
chat is rendered again, and only the tokens that no mark has broken are kept as tokens.
"""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from sdcp.errors import SdcpError
from sdcp.models.base import TokenizerParts
from sdcp.models.chat import Json, Literals, literals

# A template may make a token of one of these, as in '<|' + role + '|>'.
_ROLES = frozenset(
    {"system", "developer", "user", "assistant", "model", "tool", "function"}
    | {"ipython", "observation", "environment"}
)
_AUTHORS = ("system", "developer", "assistant")  # who may write pairs such as <think> and </think>
_TAG = re.compile(r"[^\w\s](?=.*[^\W\d_]).+[^\w\s]")
_MAX_COMPOSED = 64  # kinds of token in one chat that a template may have put together from parts
_RARE_LETTER = "\U0001242b"


class _Patterns(NamedTuple):
    """Finds where input could spell some tokens. Each match ends where the mark belongs."""

    inside: re.Pattern[str]  # a token, or its beginning before a place where the text may be cut
    ahead: re.Pattern[str]  # a string that continues what a literal of the template begins


class ChatEncoder:
    """Encodes the chats of one tokenizer. It is safe to share between threads."""

    def __init__(self, parts: TokenizerParts, encode: Callable[[str], list[int]]) -> None:
        self._parts, self._encode = parts, encode
        self._literals = literals(parts.templates.values())
        written = "\0".join((*self._literals.strings, *parts.named.values()))
        self._texts = {token: parts.pieces[token] for token in parts.special}
        for token in parts.added - parts.special:
            text = parts.pieces[token]
            if _TAG.fullmatch(text) and (text in written or _names_role(text)):
                self._texts[token] = text
        self._guarded = frozenset(self._texts)
        self._ids = {text: token for token, text in self._texts.items() if text}
        self._own = frozenset(
            text
            for text, token in self._ids.items()
            if (text in written or _names_role(text)) and token in self._tokens_of(text)
        )
        tags = {self._texts[token] for token in self._guarded - parts.special}
        added = {parts.pieces[token] for token in parts.added}
        self._pairs = {tag for tag in tags if added & _counterparts(tag)}
        self._cut_at = {tag for tag in self._own if any(tag in cut for cut in self._literals.cuts)}
        self._unknown = self._guarded.intersection(self._tokens_of(_RARE_LETTER))

    def encode(
        self,
        render: Callable[[Sequence[Json], Sequence[Json] | None, Json | None], str],
        messages: Sequence[Json],
        tools: Sequence[Json] | None,
        variables: Json | None,
    ) -> list[int]:
        text = render(messages, tools, variables)
        tokens = self._encode(text)
        found = Counter(filter(self._guarded.__contains__, tokens))
        for token in self._unknown:  # which also stands for any letter that the vocabulary lacks
            found[token] = min(found[token], text.count(self._texts[token]))
        composed = {self._texts[token] for token in +found} - self._own
        kept = self._own.union(composed if len(composed) <= _MAX_COMPOSED else ())

        mark = f"{secrets.randbits(80):025}"  # digits pass unchanged through escapes and filters
        marked = text
        # The second try lets the template find, in an assistant's message, what it splits that at.
        for allowed in (self._pairs, self._pairs | self._cut_at):
            marker = _Marker(mark, self._literals, kept)
            chat = marker.chat(messages, tools, variables, self._pairs, allowed)
            marked = render(*chat) if marker.count else text
            if not marker.count or marked.replace(mark, "") == text:
                break

        runs, between = _cut(marked, kept, mark)
        if found <= Counter(map(self._ids.__getitem__, between)) and (
            marked is text or between == _cut(text, kept, mark)[1]
        ):
            return tokens
        return self._join(runs, [self._ids[each] for each in between], self._guarded)

    def plain(self, text: str, also: Iterable[int]) -> list[int]:
        """Tokenizes a text with no guarded token, and none of `also`."""
        return self._join([text], [], self._guarded.union(also))

    def _join(self, runs: list[str], between: list[int], guarded: frozenset[int]) -> list[int]:
        tokens = []
        for at, run in enumerate(self._parts.encode_runs(runs, between, guarded)):
            # A vocabulary may also reach a guarded token by merging its letters.
            for token in run:
                is_plain = token not in guarded or (
                    token in self._unknown and self._texts[token] not in runs[at]
                )
                tokens += [token] if is_plain else self._letters_of(token)
            tokens += between[at : at + 1]
        return tokens

    def _letters_of(self, token: int) -> list[int]:
        letters, tokens = self._letters, []
        for data in map(str.encode, self._parts.pieces[token]):
            for part in [data] if data in letters else [bytes([byte]) for byte in data]:
                if part not in letters and not self._unknown:
                    piece = self._parts.pieces[token]
                    raise SdcpError(f"the vocabulary cannot write {piece!r} as text")
                tokens.append(letters.get(part, min(self._unknown, default=0)))
        return tokens

    @cached_property
    def _letters(self) -> dict[bytes, int]:
        """The tokens of one letter or one byte. Of two that spell the same, the letter's."""
        parts = self._parts
        short = {
            token: piece
            for token, piece in parts.pieces.items()
            if token not in self._guarded and (len(piece) == 1 or piece.startswith("<0x"))
        }
        return {parts.spell(t, False): t for t in sorted(short, key=lambda t: -len(short[t]))}

    def _tokens_of(self, text: str) -> list[int]:
        with suppress(SdcpError):
            return self._encode(text)
        return []


class _Marker:
    """Copies a chat's input, with a mark after each letter that could be part of a token."""

    def __init__(self, mark: str, template: Literals, tokens: frozenset[str]) -> None:
        self.count = 0
        self._mark, self._template, self._tokens = mark, template, tokens

    def chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None,
        variables: Json | None,
        for_authors: Collection[str],
        for_assistant: Collection[str],
    ) -> tuple[Any, Any, Any]:
        """Marks all but the tokens that are allowed to a message's role."""
        strict, author, assistant = (
            _patterns(self._tokens.difference(allowed), self._template)
            for allowed in ((), for_authors, for_assistant)
        )
        turns = []
        try:
            for turn in messages:
                role = turn.get("role")
                patterns = assistant if role == "assistant" else author
                turns.append(self._copy(turn, patterns if role in _AUTHORS else strict))
                if isinstance(role, str) and role in _ROLES:
                    turns[-1]["role"] = role
            return turns, self._copy(tools, strict), self._copy(variables, strict)
        except RecursionError:
            raise SdcpError("the chat is nested too deeply") from None

    def _copy(self, value: Any, patterns: _Patterns) -> Any:
        if isinstance(value, str):
            return self._marked(value, patterns)
        if isinstance(value, (list, tuple)):
            items = [self._copy(item, patterns) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, (dict, Mapping)):
            return {self._copy(k, patterns): self._copy(v, patterns) for k, v in value.items()}
        return value

    def _marked(self, text: str, patterns: _Patterns) -> str:
        # What the template compares with, or looks up, has to stay as it is.
        start = None if text in self._template.strings else patterns.ahead.match(text)
        if not start and not patterns.inside.search(text):
            return text
        self.count += 1
        end = start.end() if start else 0
        rest = patterns.inside.sub(rf"\g<0>{self._mark}", text[end:])
        return text[:end] + self._mark + rest if start else rest


@lru_cache(maxsize=64)
def _patterns(tokens: frozenset[str], template: Literals) -> _Patterns:
    cut = rf"\s*+(?:\Z|{_any_of(template.cuts)})"

    def spelling(texts: Collection[str]) -> str:
        """Matches the first letter of one of the texts, or of a beginning of it that is cut off."""
        choices = []
        for first in sorted({text[0] for text in texts}):
            rests = {text[1:] for text in texts if text[0] == first}
            beginnings = {rest[:end] for rest in rests for end in range(len(rest))}
            letter = _any_of({first, first.swapcase()})
            choices.append(f"{letter}(?=(?i:{_any_of(rests)}|{_any_of(beginnings)}{cut}))")
        return "|".join(choices) or "(?!)"

    begun = {
        token[end:]
        for token in tokens
        for end in range(1, len(token))
        if any(text.endswith(token[:end]) for text in template.strings)
    }
    return _Patterns(re.compile(spelling(tokens)), re.compile(rf"\s*+(?:{spelling(begun)})"))


def _cut(text: str, tokens: frozenset[str], mark: str) -> tuple[list[str], list[str]]:
    """The runs of a text without their marks, and the unmarked tokens between the runs."""
    runs, between, start = [], [], 0
    for match in _finder(tokens).finditer(text):
        if not text.startswith(mark, match.end()):
            runs.append(text[start : match.start()].replace(mark, ""))
            between.append(match[0])
            start = match.end()
    return [*runs, text[start:].replace(mark, "")], between


@lru_cache(maxsize=64)
def _finder(tokens: frozenset[str]) -> re.Pattern[str]:
    return re.compile(_any_of(tokens))


def _any_of(texts: Iterable[str]) -> str:
    """An expression for the longest of the texts."""
    choices = [re.escape(text) for text in sorted(texts, key=lambda text: (-len(text), text))]
    return f"(?:{'|'.join(choices)})" if choices else "(?!)"


def _names_role(token: str) -> bool:
    return re.sub(r"\W", "", token).lower() in _ROLES


def _counterparts(tag: str) -> set[str]:
    """`</think>` for `<think>`, and the reverse."""
    return {f"{tag[0]}/{tag[1:]}", tag.replace("/", "", 1)} - {tag}
