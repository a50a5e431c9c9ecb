"""A toy model that costs virtual time and next to no real time, and whose KV can be shared."""

from array import array
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np

from sdcp._native import sampling
from sdcp.protocol.codes import Rule
from sdcp.protocol.contract import profile_of
from tests.support.picking import Picking

VOCAB = 16
CONTEXT = 4096
_ROWS = 4093
BREAKAGES = ("raises", "NaN", "panics", "hangs")
_HANG_S = 9.0


class Panic(BaseException):
    """As Rust's is."""


@dataclass(frozen=True)
class Cost:
    pass_s: float
    token_s: float


@cache
def _table(noise):
    draws = np.random.default_rng(0).standard_normal((2, _ROWS, VOCAB))
    return (2 * draws[0] + noise * draws[1]).astype(np.float32)


def _next_state(state, token):
    return (state * 1_000_003 + token + 1) % 2_147_483_647


def rows_of(tokens):
    """The target's logits after each of these tokens."""
    states = list(accumulate(tokens, _next_state, initial=0))[1:]
    return _table(0.0)[[state % _ROWS for state in states]]


class Scorer:
    """A position's KV is a hash of all up to it, so any mistake with KV changes the output."""

    vocab = VOCAB
    context = CONTEXT
    block_tokens = 8
    block_bytes = 64
    kv_layout = "hashes"
    breakage = None  # one of BREAKAGES
    has_failed = False

    def __init__(self, spend, cost, blocks, noise=0.0):
        self.blocks = blocks
        self.sequences = {}
        self.pinned = {}
        self._spend = spend
        self._cost = cost
        self._table = _table(noise)

    def score(self, jobs):
        self.has_failed = self.breakage is not None
        if self.breakage in ("raises", "panics"):
            raise (Panic if self.breakage == "panics" else RuntimeError)("it is broken")
        self._spend(_HANG_S * (self.breakage == "hangs"))
        rows = []
        for sequence, start, tokens, wanted in jobs:
            held = self.sequences.setdefault(sequence, [])
            assert start <= len(held) and 0 <= wanted <= len(tokens) > 0 and max(tokens) < VOCAB
            del held[start:]
            state = held[-1] if held else 0
            for token in tokens:
                state = _next_state(state, token)
                held.append(state)
            rows += [state % _ROWS for state in held[len(held) - wanted :]]
        self._spend(self._cost.pass_s + self._cost.token_s * sum(len(job.tokens) for job in jobs))
        logits = self._table.take(rows, axis=0)
        return logits * np.nan if self.breakage == "NaN" else logits

    def release(self, sequence):
        self.sequences.pop(sequence, None)

    def pin(self, key, sequence, index):
        block = self.sequences[sequence][index * self.block_tokens :][: self.block_tokens]
        assert key not in self.pinned and len(block) == self.block_tokens
        self.pinned[key] = block

    def unpin(self, key):
        del self.pinned[key]

    def attach(self, sequence, index, keys):
        held = self.sequences.setdefault(sequence, [])
        assert len(held) >= index * self.block_tokens
        held[index * self.block_tokens :] = [state for key in keys for state in self.pinned[key]]

    def read_block(self, key, out):
        out[:] = array("q", self.pinned[key]).tobytes()

    def write_block(self, key, data):
        self.pinned[key] = array("q", bytes(data)).tolist()


class PickingScorer(Picking, Scorer):
    pass


class Reference:
    """The target on its own, a token at a time: no roles, no drafts and no faults."""

    def __init__(self, prompt, rule, seed):
        self._rule = rule
        self._key = sampling.coupled_key(seed, prompt)
        self._state = 0
        self._index = -len(prompt)
        for token in prompt:
            self.advance(token)

    def advance(self, token):
        self._state = _next_state(self._state, token)
        self._index += 1

    def allowed(self, profile):
        """The next token. Rule 2 draws by round, so there it is any that the profile leaves."""
        logits = _table(0.0)[self._state % _ROWS]
        if self._rule == Rule.COUPLED:
            cuts = profile_of(profile)
            return [sampling.coupled_round(logits[None], [], cuts, self._key, self._index)[1]]
        count = 1 if self._rule == Rule.GREEDY else profile["top_k"]
        return np.argsort(-logits)[:count].tolist()
