"""Turns text and chats into tokens, and tokens back into text."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType

from sdcp.errors import ModelError, SdcpError, one_line
from sdcp.models.base import TokenizerParts
from sdcp.models.chat import Json, render
from sdcp.models.chat_text import ChatEncoder
from sdcp.models.checkpoint import Checkpoint
from sdcp.models.digests import cbor_digest
from sdcp.models.infill import Infill, find_infill


class Tokenizer:
    """A model's tokenizer, chat template and stop tokens. It is safe to share between threads."""

    size: int  # one more than the highest id; a model's logits may be wider
    stop_tokens: tuple[int, ...]  # the ids that end an answer, ascending

    pieces: Mapping[int, str]  # each token as tokenizer.json would write it
    added: Set[int]  # the added tokens, special or not
    special: Set[int]  # the tokens that are not text
    named: Mapping[str, str]  # what templates call `eos_token` and the like
    templates: Mapping[str, str]  # the chat templates by name

    @classmethod
    def load(
        cls,
        folder: Path | str,
        chat_template: str | None = None,
        special_tokens_in_text: bool = False,
    ) -> "Tokenizer":
        """Reads the tokenizer of a model's folder or GGUF file.

        `chat_template` is a template's source, to replace all of the model's. With
        `special_tokens_in_text`, the text of a chat can spell special tokens.
        """
        try:
            parts = Checkpoint(Path(folder)).tokenizer_parts()
            if chat_template is not None:
                parts = parts._replace(templates={"default": chat_template})
            return cls(parts, special_tokens_in_text)
        except SdcpError:
            raise
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise ModelError(f"cannot use the tokenizer in {folder}: {one_line(error)}") from None

    def __init__(self, parts: TokenizerParts, special_tokens_in_text: bool = False) -> None:
        self.pieces, self.added = MappingProxyType(parts.pieces), frozenset(parts.added)
        self.special, self.named, self.templates = parts.special, parts.named, parts.templates
        self._parts = parts
        self._pieces, self._special = parts.pieces, parts.special
        self._special_ids = {parts.pieces[token]: token for token in parts.special}
        self.size = max(parts.pieces) + 1
        self.stop_tokens = tuple(sorted(parts.stop_tokens))
        self._guards_chats = not special_tokens_in_text

    @cached_property
    def digest(self) -> bytes:
        """SHA-256 of the CBOR array of tokens by id (null for a gap), whatever the file layout."""
        pieces = self._parts.digested or self._pieces
        return cbor_digest([pieces.get(token) for token in range(max(pieces) + 1)])

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self._parts, partial(self.encode, special=False))

    @cached_property
    def infill(self) -> Infill | None:
        """The tokens for filling in the middle of a text, if the model has them."""
        return find_infill(self._pieces, self._parts.roles or {})

    @cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """The tokens that `encode` adds before a text, such as BOS, and those after it."""
        bare, whole = self.encode("a", False), self.encode("a")
        at = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
        return whole[:at], whole[at + len(bare) :]

    @property
    def has_chat_template(self) -> bool:
        return "default" in self._parts.templates

    @property
    def template_source(self) -> str:
        """The source of all the chat templates."""
        return "\n".join(self._parts.templates.values())

    def encode(self, text: str, special: bool = True) -> list[int]:
        """Tokenizes a text. `special` adds what a plain prompt needs, such as the BOS token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            surrogate = f"U+{ord(text[error.start]):04X}"
            raise SdcpError(f"the text is not valid Unicode: lone surrogate {surrogate}") from None
        try:
            return self._parts.encode(text, special)
        except Exception as error:
            raise SdcpError(f"the text cannot be tokenized: {one_line(error)}") from None

    def encode_plain(self, text: str, also: Iterable[int] = ()) -> list[int]:
        """Tokenizes a text that can spell no special token, and none of `also`."""
        self.encode(text, False)  # which names what is wrong with it
        return self._chats.plain(text, also)

    def encode_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        variables: Json | None = None,
        stand_ins: Mapping[str, str] | None = None,
        cut: Callable[[str], str] | None = None,
    ) -> list[int]:
        """Tokenizes a chat. Its strings stay text, unless special tokens in text are allowed."""
        prompt = partial(self.render_chat, stand_ins=stand_ins, cut=cut)
        if self._guards_chats:
            return self._chats.encode(prompt, messages, tools, variables)
        return self.encode(prompt(messages, tools, variables), special=False)

    def render_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        variables: Json | None = None,
        stand_ins: Mapping[str, str] | None = None,
        cut: Callable[[str], str] | None = None,
    ) -> str:
        """The chat as a prompt. `variables` are further names for the template.

        Each key of `stand_ins` is replaced by its value, as if the template had written that.
        `cut` takes the rendered text, and returns the part of it that is the prompt.
        """
        text = render(self._parts.templates, self._parts.named, messages, tools, variables)
        for stand_in, own in (stand_ins or {}).items():
            text = text.replace(stand_in, own)
        return text if cut is None else cut(text)

    def special_token(self, name: str) -> int | None:
        return self._special_ids.get(name)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text without special tokens and unknown ids. Invalid UTF-8 becomes U+FFFD."""
        shown = filter(self.is_text, tokens)
        parts = [self.token_bytes(token, first=not index) for index, token in enumerate(shown)]
        return b"".join(parts).decode(errors="replace")

    def is_text(self, token: int) -> bool:
        return token in self._pieces and token not in self._special

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """A token's bytes inside a text, or `first` in one. A special token gives its name."""
        piece = self._pieces.get(token)
        if piece is None:
            return b""
        return piece.encode() if token in self._special else self._parts.spell(token, first)
