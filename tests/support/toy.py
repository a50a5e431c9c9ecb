"""A toy language model whose distributions are known, for tests of the roles. Needs no torch."""

import hashlib
import threading
import time
import zlib
from pathlib import Path

import numpy as np

from sdcp.models import ModelCard
from tests.support.picking import Picking

TOKENIZER = hashlib.sha256(b"toy tokenizer").digest()


def card(name="toy"):
    return ModelCard(name, Path(name), hashlib.sha256(name.encode()).digest(), TOKENIZER)


class ToyScorer:
    """Logits are a hash of the whole prefix, so any mistake with KV changes the output.

    `noise` makes a draft model of the one with the same seed, and `sign=-1` its opposite.
    """

    block_tokens = 4

    def __init__(
        self, seed=0, noise=0.0, sign=1, vocab=32, context=4096, blocks=1 << 16, delay_s=0.0
    ):
        self.vocab, self.context, self.blocks = vocab, context, blocks
        self.delay_s = delay_s
        self.sequences = {}
        self.passes = []  # the jobs of each
        self.gate = threading.Event()  # clear it to hold up the next pass
        self.gate.set()
        self._seed, self._noise, self._sign = seed, noise, sign

    def logits(self, tokens):
        key = zlib.crc32(np.asarray(tokens, np.uint32).tobytes())
        draws = np.random.default_rng([self._seed, key]).standard_normal((self.vocab, 2))
        return (self._sign * 2 * draws[:, 0] + self._noise * draws[:, 1]).astype(np.float32)

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens).argmax()))
        return tokens[len(prompt) :]

    def score(self, jobs):
        assert self.gate.wait(30)
        time.sleep(self.delay_s)
        assert len({job.sequence for job in jobs}) == len(jobs)
        self.passes.append(jobs)
        rows = []
        for job in jobs:
            held = self.sequences.setdefault(job.sequence, [])
            assert job.start <= len(held) and 0 <= job.rows <= len(job.tokens) > 0
            held[job.start :] = job.tokens
            assert len(held) <= self.context and max(job.tokens) < self.vocab
            rows += [self.logits(held[: len(held) - back]) for back in reversed(range(job.rows))]
        used = sum(-(-len(held) // self.block_tokens) for held in self.sequences.values())
        assert used <= self.blocks
        return np.array(rows, np.float32).reshape(-1, self.vocab)

    def release(self, sequence):
        self.sequences.pop(sequence, None)


class PickingScorer(Picking, ToyScorer):
    pass


def rounded(precision, **options):
    """A toy scorer that states a precision."""
    scorer = ToyScorer(**options)
    scorer.precision = precision
    return scorer
