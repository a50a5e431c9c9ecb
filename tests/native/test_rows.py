"""The checks of section 6.3, step 5."""

import os
import random
import struct

import numpy as np
import pytest

from sdcp._native import sampling
from sdcp._native.sampling import BadRows, DraftRows, Draws, Profile

VOCAB = 1031
GOOD = np.full((2, VOCAB), 1 / VOCAB, np.float32)


def sparse(ids, values):
    return struct.pack(f"<{len(ids) + 1}I{len(values)}f", len(ids), *ids, *values)


@pytest.fixture(params=["dense", "mapped", "sparse"])
def load(request, tmp_path):
    def load(rows, tokens):
        if request.param == "sparse":
            data = b"".join(sparse(range(VOCAB), row) for row in rows)
            return DraftRows.sparse(data, tokens, VOCAB)
        if request.param == "dense":
            return DraftRows.dense(rows.tobytes(), tokens, VOCAB)
        rows.tofile(tmp_path / "rows")
        return DraftRows.mapped(str(tmp_path / "rows"), tokens, VOCAB)

    return load


@pytest.mark.parametrize("where", [0, 500, VOCAB - 1])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.nan, "not finite"),
        (-np.nan, "not finite"),
        (np.inf, "not finite"),
        (-1e-40, "negative"),
        (0.003, "sums to 1.002"),
        (0.0, "no mass"),
        (-0.0, "no mass"),
    ],
)
def test_one_bad_value_refuses_the_proposal(load, where, value, cause):
    rows = GOOD.copy()
    rows[1, where] = value
    with pytest.raises(BadRows, match=f"row 2 .*{cause}"):
        load(rows, [7, where])


def test_a_sum_may_be_off_by_a_thousandth(load):
    load(GOOD * 0.9991, [0, 0])
    load(GOOD * 1.0009, [0, 0])
    with pytest.raises(BadRows, match="sums to"):
        load(GOOD * 0.9989, [0, 0])


@pytest.mark.parametrize(
    ("rows", "tokens"), [(2, [0]), (1, [0, 0]), (0, [0]), (0, []), (1, [VOCAB])]
)
def test_rows_and_tokens_must_match(load, rows, tokens):
    with pytest.raises(BadRows):
        load(GOOD[:rows], tokens)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (sparse([2, 1], [0.5, 0.5]), "do not rise"),
        (sparse([1, 1], [0.5, 0.5]), "do not rise"),
        (sparse([1, 4], [0.5, 0.5]), "outside the vocabulary"),
        (sparse([0, 2], [0.5, 0.5]), "no mass"),
        (sparse([], []), "sums to"),
        (sparse([1], [1])[:-1], "cut short"),
        (b"\xff" * 12, "cut short"),
        (sparse([1], [1]) + b"\0", "1 bytes follow"),
    ],
)
def test_a_malformed_sparse_row(data, cause):
    with pytest.raises(BadRows, match=cause):
        DraftRows.sparse(data, [1], 4)


def test_an_absurd_width_allocates_nothing():
    with pytest.raises(BadRows, match="bytes, not 4"):
        DraftRows.dense(bytes(4), [0] * 64, 2**63)


def test_only_a_regular_file_is_mapped(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name in ("absent", "pipe", "."):
        with pytest.raises(OSError):
            DraftRows.mapped(str(tmp_path / name), [0], 1)


def test_mutated_sparse_rows_are_refused_or_usable():
    rng, usable = random.Random(0), 0
    good = sparse([1, 200, 599], [0.25, 0.5, 0.25]) * 2
    logits = np.zeros((3, 600), np.float32)
    for case in range(20_000):
        data = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 255, rng.randrange(256)])
        try:
            rows = DraftRows.sparse(bytes(data), [200, 599], 600)
        except BadRows:
            continue
        usable += 1
        draws = Draws.seeded(case, bytes(16), 1)
        assert sampling.speculative_round(logits, rows, Profile(), draws)[1] < 600
    assert 0 < usable < 20_000
