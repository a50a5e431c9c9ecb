"""A proposal's draft rows, dense or sparse, against a plain reading and then through rule 2."""

import contextlib
import math
import struct

import numpy as np

from sdcp._native import sampling

# Sparse or not, the vocabulary, the number of tokens, four tokens, and a seed.
_HEAD = struct.Struct("<BHB4HB")
_MAX_VOCAB = 600  # over two of the sampler's blocks
_PROFILES = [(1000, 0, 1000), (0, 0, 1000), (700, 3, 1000), (1500, 0, 800)]


def seeds():
    for vocab in (1, 2, 17, 256, 257, 599):
        for count in (1, 3):
            tokens = [vocab - 1, 0, vocab // 2, 0]
            yield (
                _HEAD.pack(0, vocab, count, *tokens, 0)
                + np.full(count * vocab, 1 / vocab, "<f4").tobytes()
            )
            ids = sorted(set(tokens))
            row = struct.pack(f"<I{len(ids)}I", len(ids), *ids)
            row += np.full(len(ids), 1 / len(ids), "<f4").tobytes()
            yield _HEAD.pack(1, vocab, count, *tokens, 1) + count * row


@contextlib.contextmanager
def target(_folder):
    logits = 3 * np.random.default_rng(0).standard_normal((5, _MAX_VOCAB), np.float32)
    logits[:, 1::5] = -np.inf
    yield lambda data: check(logits, data.ljust(_HEAD.size, b"\0"))


def check(logits, data):
    sparse, vocab, count, *tokens, seed = _HEAD.unpack_from(data)
    vocab, tokens, data = vocab % _MAX_VOCAB, tokens[: count % 5], data[_HEAD.size :]
    plain = (read_sparse if sparse % 2 else read_dense)(data, len(tokens), vocab)
    error = worst_error(plain, tokens, vocab)
    try:
        build = sampling.DraftRows.sparse if sparse % 2 else sampling.DraftRows.dense
        rows = build(data, tokens, vocab)
    except sampling.BadRows:
        assert error > 0.999e-3
        return False
    assert error < 1.001e-3
    logits = np.ascontiguousarray(logits[: len(tokens) + 1, :vocab])
    rest = sampling.Profile(*_PROFILES[seed % 4]), sampling.Draws.seeded(seed, bytes(16), 1)
    accepted, extra = sampling.speculative_round(logits, rows, *rest)
    for position, token in enumerate([*tokens[:accepted], extra]):
        assert logits[position, token] > -np.inf
    dense = sampling.DraftRows.dense(plain.tobytes(), tokens, vocab)
    assert sampling.speculative_round(logits, dense, *rest) == (accepted, extra)
    return True


def worst_error(rows, tokens, vocab):
    """How far a row's sum is from 1; infinite for rows that are wrong in another way."""
    if rows is None or not tokens or max(tokens) >= vocab:
        return math.inf
    if not np.isfinite(rows).all() or (rows < 0).any():
        return math.inf
    if not all(row[token] > 0 for row, token in zip(rows, tokens, strict=True)):
        return math.inf
    return np.abs(rows.sum(axis=1, dtype=np.float64) - 1).max()


def read_dense(data, count, vocab):
    fits = len(data) == 4 * count * vocab
    return np.frombuffer(data, "<f4").reshape(count, vocab) if fits else None


def read_sparse(data, count, vocab):
    rows = np.zeros((count, vocab), "<f4")
    for row in rows:
        size = int.from_bytes(data[:4], "little")
        if len(data) < 4 + 8 * size:
            return None
        ids = list(struct.unpack_from(f"<{size}I", data, 4))
        if ids != sorted(set(ids)) or max(ids, default=0) >= vocab:
            return None
        row[ids] = np.frombuffer(data, "<f4", size, 4 + 4 * size)
        data = data[4 + 8 * size :]
    return None if data else rows
