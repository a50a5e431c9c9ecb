"""A draft engine for any tiny checkpoint: transformers with no KV, wrong a third of the time."""

import zlib

import numpy as np

from sdcp.models import Checkpoint
from tests.support.tiny_models import reference_logits


class Oracle:
    block_tokens, blocks = 16, 4096

    def __init__(self, folder, options):
        checkpoint = Checkpoint(folder)
        self.vocab, self.context = checkpoint.vocab, checkpoint.context
        self._folder, self._tokens = folder, {}

    def score(self, jobs):
        rows = []
        for sequence, start, tokens, count in jobs:
            held = self._tokens[sequence] = [*self._tokens.get(sequence, [])[:start], *tokens]
            logits = reference_logits(self._folder, held) if count else ()
            for end in range(len(held) - count + 1, len(held) + 1):
                is_wrong = zlib.crc32(str(held[:end]).encode()) % 3 == 0
                rows.append(np.roll(logits[end - 1], is_wrong))
        return np.array(rows, np.float32).reshape(-1, self.vocab)

    def release(self, sequence):
        self._tokens.pop(sequence, None)
