"""Compiles grammars with llguidance, for a model's tokenizer and on threads of their own."""

import threading
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from sdcp.aio import BoundedExecutor
from sdcp.grammar.constraint import Constraint, GrammarFailed, cause
from sdcp.grammar.precheck_child import LIMITS
from sdcp.grammar.schemas import MAX_GRAMMAR_CHARS
from sdcp.models import Tokenizer
from sdcp.protocol.problems import Kind, Problem

_MAX_WAITING = 256
_LONGEST_BYTES = 32
_SEPARATE = "\n"  # ends a word in every tokenizer that puts a space before the first

_loading = threading.Lock()
_loaded: "WeakValueDictionary[Path, GrammarTokenizer]" = WeakValueDictionary()


class _TokenizerAdapter:
    """A tokenizer for `TokenizerWrapper`. Each token has the bytes that a client is shown."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Each session has its own stop tokens, so llguidance ends with one that no model has.
        self.eos_token_id = tokenizer.size
        ids = range(tokenizer.size + 1)
        self._hidden = {t for t in ids if t in tokenizer.stop_tokens or not tokenizer.is_text(t)}
        self.special_token_ids = sorted(self._hidden)
        self.tokens = [tokenizer.token_bytes(token) or b"<[%d]>" % token for token in ids]
        self._by_bytes: dict[bytes, int] = {}

    def __call__(self, text: str) -> list[int]:
        """The usual tokens for text that continues other text, and never a special one."""
        wanted = text.encode()  # the wrapper learns from this failing that we take no bytes
        for before in ("", _SEPARATE):
            tokens = self._tokenizer.encode(before + text, special=False)
            spelt = b""
            for start in reversed(range(len(tokens))):
                spelt = self.tokens[tokens[start]] + spelt
                if tokens[start] in self._hidden or len(spelt) > len(wanted):
                    break
                if spelt == wanted:
                    return tokens[start:]
        return self._longest_first(wanted)

    def _longest_first(self, data: bytes) -> list[int]:
        """Tokenizes greedily the text that the tokenizer would change, or take as special."""
        if not self._by_bytes:
            self._by_bytes = {b: t for t, b in enumerate(self.tokens) if t not in self._hidden}
        tokens = []
        while data:
            heads = (data[:length] for length in range(min(len(data), _LONGEST_BYTES), 0, -1))
            if (head := next((head for head in heads if head in self._by_bytes), None)) is None:
                break
            tokens.append(self._by_bytes[head])
            data = data[len(head) :]
        return tokens


class GrammarTokenizer:
    """A model's tokenizer, prepared for llguidance. Make it before serving: that holds the GIL
    for a good part of a second.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.digest = tokenizer.digest
        self.size = tokenizer.size
        self.token_bytes = tokenizer.token_bytes
        self._tokenizer = LLTokenizer(TokenizerWrapper(_TokenizerAdapter(tokenizer)))

    def constrain(
        self, grammar: str, stop: Collection[int], vocab: int, output: Sequence[int] = ()
    ) -> Constraint:
        """Compiles and feeds in `output`. Blocks without the GIL, and raises GrammarFailed."""
        if len(grammar) > MAX_GRAMMAR_CHARS:
            raise GrammarFailed(f"it is over {MAX_GRAMMAR_CHARS} characters")
        if not stop:
            raise GrammarFailed("there is no stop token to end the output with")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        if matcher.is_error():
            raise GrammarFailed(cause(matcher.get_error()))
        constraint = Constraint(matcher, self.size, stop, vocab)
        if not output or output[-1] not in stop:
            constraint.allowed(output, ())
        return constraint


def load_grammar_tokenizer(folder: Path) -> GrammarTokenizer:
    """Loads a model's tokenizer, blocking. The roles of one process share the result."""
    with _loading:
        if (grammar_tokenizer := _loaded.get(folder)) is None:
            grammar_tokenizer = _loaded[folder] = GrammarTokenizer(Tokenizer.load(folder))
        return grammar_tokenizer


class Compiler:
    """Compiles a role's grammars away from its event loop and its engine's thread."""

    def __init__(self, grammar_tokenizer: GrammarTokenizer) -> None:
        self.grammar_tokenizer = grammar_tokenizer
        refusal = partial(Problem, 429, f"{_MAX_WAITING} grammars are waiting to be compiled")
        self._threads = BoundedExecutor("sdcp-grammar", 2, _MAX_WAITING, refusal)

    def close(self) -> None:
        self._threads.close()

    async def constrain(
        self, grammar: str, stop: Collection[int], vocab: int, output: Sequence[int]
    ) -> Constraint:
        """Compiles a grammar. Raises Problem if it is bad, or if too many are waiting."""
        try:
            return await self._threads.run(
                lambda: self.grammar_tokenizer.constrain(grammar, stop, vocab, output)
            )
        except GrammarFailed as error:
            raise Problem(Kind.BAD_CONTRACT, str(error)) from None
