"""Draws draft tokens from a draft model's logits, with the q rows that rule 2 needs."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import numpy as np

from sdcp._native import sampling
from sdcp.engine.base import Coupling, DeviceLogits, Logits
from sdcp.grammar.constraint import GrammarFailed
from sdcp.protocol.codes import Rule
from sdcp.protocol.contract import profile_of
from sdcp.protocol.messages import Contract, Sampling
from sdcp.sampling.base import Mask, Row
from sdcp.sampling.chain import NoTokenLeft, ProcessorChain
from sdcp.sampling.device import coupling_of


@dataclass(slots=True)
class Draft:
    """Tokens to propose. Under rule 2 each has a q row, all of them dense or all sparse."""

    tokens: list[int] = field(default_factory=list)
    dense_rows: list[Row] = field(default_factory=list)
    sparse_rows: list[bytes] = field(default_factory=list)

    def cut(self, length: int) -> "Draft":
        """The first tokens. Under rule 2, `length` must not depend on the tokens cut off."""
        return Draft(self.tokens[:length], self.dense_rows[:length], self.sparse_rows[:length])


class DraftSampler:
    """Draws one session's draft tokens, as its verifier would process and judge them.

    It follows the chain only so that more is accepted: the verifier enforces it.
    """

    def __init__(
        self,
        contract: Contract,
        prompt: Sequence[int],
        chain: ProcessorChain,
        vocab: int | None,
        sparse_top: int,
    ) -> None:
        self.contract = contract
        self.rule = contract["rule"]
        self.chain = chain
        self.vocab = vocab  # of the target, if known
        self.sends_dense_rows = self.rule == Rule.SPECULATIVE and not sparse_top
        self.output: list[int] = []
        self.limit = 1  # of this round's draft
        self._sparse_top = sparse_top
        self._sampling = contract.get("sampling", {})
        self.profile = profile_of(self._sampling, chain.min_p_micro)
        self._key = b""
        if self.rule == Rule.COUPLED:
            self._key = sampling.coupled_key(self._sampling["seed"], prompt)
        self._prompt_tokens = len(prompt)

    @property
    def is_plain(self) -> bool:
        """Whether an engine can pick its tokens, with `coupling` or else greedily."""
        return self.rule != Rule.SPECULATIVE and not self.chain

    @property
    def coupling(self) -> Coupling | None:
        return coupling_of(self._key, self._prompt_tokens, self._sampling)

    def advance(self, committed: Sequence[int], limit: int, profile: Sampling) -> None:
        """Begins the round that follows these newly committed tokens."""
        self.output += committed
        self.limit = limit
        if profile != self._sampling:
            self._sampling, self.profile = profile, profile_of(profile, self.chain.min_p_micro)

    def pick(self, draft: Draft, logits: Logits, random: Random) -> float:
        """Appends the model's choice, and returns its confidence. Raises BadLogits."""
        if not isinstance(logits, np.ndarray):
            (best,), (softmax,) = logits.best()
            usable = softmax > 0 and best < (self.vocab or logits.vocab) and not self.chain
            if usable and self.rule == Rule.GREEDY:
                draft.tokens.append(int(best))
                return float(softmax)
            whole = self.sends_dense_rows or not usable
            logits = np.asarray(logits) if whole else _top_only(logits)
        width = self.vocab or len(logits)
        logits = logits[:width]  # ids that the target lacks are cut before sampling, never after
        self.chain.apply(logits, self.output, draft.tokens)
        if (allowed := self._grammar_mask(draft.tokens)) is not None:
            logits = logits[: len(allowed)]
            np.copyto(logits, -np.inf, where=~allowed[: len(logits)])
        with suppress(NoTokenLeft):  # the verifier says so, if the output gets here
            self.chain.restrict(logits, self.output, draft.tokens)
        if self.rule != Rule.SPECULATIVE:
            token, confidence = self._likeliest(logits, len(draft.tokens))
        elif self.sends_dense_rows:
            row = np.empty(width, np.float32)
            token, confidence = sampling.draft_dense(logits, self.profile, random.random(), row)
            draft.dense_rows.append(row)
        else:
            token, confidence, sparse_row = sampling.draft_sparse(
                logits, self.profile, random.random(), self._sparse_top
            )
            draft.sparse_rows.append(sparse_row)
        draft.tokens.append(token)
        return confidence

    def _likeliest(self, row: Row, position: int) -> tuple[int, float]:
        """The token that the verifier is likeliest to put at a position, and the confidence."""
        if self.rule == Rule.COUPLED:
            return sampling.draft_coupled(row, self.profile, self._key, len(self.output) + position)
        return sampling.draft_greedy(row)

    def certain(self, tokens: Sequence[int], draft: Draft | None = None) -> Draft:
        """Makes a draft of tokens that were not sampled, or appends them. Their q is one-hot."""
        draft = draft or Draft()
        draft.tokens += tokens
        for token in tokens if self.rule == Rule.SPECULATIVE else ():
            if self.sends_dense_rows:
                assert self.vocab is not None
                draft.dense_rows.append(np.zeros(self.vocab, np.float32))
                draft.dense_rows[-1][token] = 1.0
            else:
                draft.sparse_rows.append(one_hot_row(token))
        return draft

    def usable(self, guess: Sequence[int]) -> list[int]:
        """An outside guess, up to its first stop token or an id that the target lacks."""
        tokens: list[int] = []
        for token in guess:
            if self._is_full(tokens) or not 0 <= token < (self.vocab or 2**32):
                break
            tokens.append(token)
        return tokens

    def forced(self, drafted: Sequence[int]) -> int | None:
        """The next token, if the chain leaves no choice and the draft has room for it."""
        if self._is_full(drafted) or (mask := self._allowed(drafted)) is None:
            return None
        return int(mask.argmax()) if np.count_nonzero(mask) == 1 else None

    def conform(
        self, guess: Sequence[int], chances: Sequence[float] | None = None
    ) -> tuple[list[int], list[float]]:
        """As much of a guess as the chain allows, and then what it forces, with their chances."""
        chances = chances or [1.0] * len(guess)
        if self.chain.grammar is None and not (self.chain.restricts and self.vocab):
            return list(guess), list(chances)
        tokens: list[int] = []
        revised: list[float] = []
        while not self._is_full(tokens):
            at = len(tokens)
            if (token := self.forced(tokens)) is not None:
                if at < len(guess) and guess[at] != token:
                    guess = ()
                tokens.append(token)
                revised.append(1.0)
                continue
            mask = self._allowed(tokens)
            if at >= len(guess) or mask is None or guess[at] >= len(mask) or not mask[guess[at]]:
                break
            tokens.append(guess[at])
            revised.append(chances[at])
        return tokens, revised

    def _is_full(self, drafted: Sequence[int]) -> bool:
        stop = self.contract["stop"]
        return len(drafted) >= self.limit or (bool(drafted) and drafted[-1] in stop)

    def _allowed(self, drafted: Sequence[int]) -> Mask | None:
        """What the grammar and the restrictions allow next. None if there are neither."""
        mask = self._grammar_mask(drafted)
        if mask is None and self.chain.restricts and self.vocab:
            mask = np.ones(self.vocab, np.bool_)
        if mask is not None:
            with suppress(NoTokenLeft):
                return self.chain.narrow(mask, self.output, drafted)
        return mask

    def _grammar_mask(self, drafted: Sequence[int]) -> Mask | None:
        """The grammar's mask. A grammar that fails is dropped, and drafting goes on without."""
        if self.chain.grammar is None:
            return None
        try:
            return self.chain.grammar.allowed(self.output, drafted)
        except GrammarFailed:
            self.chain.drop_grammar()
            return None


def one_hot_row(token: int) -> bytes:
    """The sparse q row of a token that was not sampled."""
    return struct.pack("<IIf", 1, token, 1.0)


def _top_only(logits: DeviceLogits) -> Row:
    """A row cut to its top logits. The output stays exact, since a sparse q row reports the cut."""
    row = np.full(logits.vocab, -np.inf, np.float32)
    ids, values = logits.top()
    row[ids] = values
    return row
