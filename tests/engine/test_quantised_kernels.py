"""Each quantised type against the gguf package's dequantisation."""

import numpy as np
import pytest

from sdcp._native import kernels

pytest.importorskip("gguf")  # a machine that runs only the CUDA tests may lack it

from tests.support import gguf_blocks
from tests.support.gguf_blocks import block_sizes, dequantised, random_rows

SHAPES = [(1, 1), (15, 2), (17, 3), (33, 1), (100, 9)]  # outputs, and blocks in each
ROWS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 25, 241]

each_kind = pytest.mark.parametrize("kind", gguf_blocks.HALVES)


@pytest.fixture(params=kernels.instruction_sets())
def cpu(request):
    return kernels.Cpu(3, request.param)


@pytest.fixture
def read(cpu, tmp_path):
    """Packs pairs of a type and its rows from odd places in a file."""

    def read(*parts, dtype="stored", paired_head=0, inputs=None):
        file, places = tmp_path / "weights", []
        with file.open("wb") as stream:
            for kind, rows in parts:
                stream.write(b"odd")
                places.append((file, stream.tell(), kind, len(rows), paired_head))
                stream.write(rows.tobytes())
        inputs = inputs or dequantised(*parts[0]).shape[1]
        return kernels.Matrix.read(cpu, places, inputs, dtype)

    return read


def rounded(rows, kind):
    """Activations as the kernels take them: eight bits, with a scale for each 32."""
    blocks = rows.reshape(len(rows), -1, 32)
    scales = abs(blocks).max(axis=2, keepdims=True) / np.float32(127)
    if block_sizes(kind)[0] > 32:
        scales = np.exp2(np.ceil(np.log2(scales.astype(np.float64))))
    return (np.rint(blocks * (1 / scales)) * scales.astype(np.float64)).reshape(rows.shape)


@each_kind
def test_weights_keep_their_values_and_products_ignore_the_other_rows(cpu, read, kind):
    for outputs, blocks in SHAPES:
        stored = random_rows(kind, outputs, blocks)
        matrix, weights = read((kind, stored)), dequantised(kind, stored)
        np.testing.assert_array_equal(matrix.look_up(range(outputs)), weights)
        rows = np.random.default_rng(0).standard_normal((max(ROWS), weights.shape[1]), np.float32)
        everything = matrix.apply(cpu, rows)
        expected = rounded(rows, kind) @ weights.T
        tolerance = 2e-6 * weights.shape[1] ** 0.5
        np.testing.assert_allclose(everything, expected, atol=tolerance, rtol=1e-6)
        for first in (len(rows) - count for count in ROWS):
            np.testing.assert_array_equal(matrix.apply(cpu, rows[first:]), everything[first:])


@each_kind
def test_sums_do_not_overflow_at_the_extremes(cpu, read, kind):
    stored = np.repeat(np.uint8([[0x00], [0xFF], [0x80], [0x7F]]), block_sizes(kind)[1], axis=1)
    for at in gguf_blocks.HALVES[kind]:
        stored[:, at : at + 2] = np.float16([1]).view(np.uint8)
    if kind == "Q6_K":  # its scales would be 0 where its codes are lowest
        stored[:, 192:208] = 0x80
    weights = dequantised(kind, stored)
    rows = np.outer([127, -127 * 2.0**70, 0], np.ones(weights.shape[1])).astype(np.float32)
    products = read((kind, stored)).apply(cpu, rows)
    np.testing.assert_allclose(products, rows.astype(np.float64) @ weights.T, rtol=1e-5)


@each_kind
def test_a_nan_or_infinity_spoils_its_own_row_only(cpu, read, kind):
    rows = np.ones((3, 2 * block_sizes(kind)[0]), np.float32)
    rows[0, 5], rows[2, 40] = np.nan, np.inf
    finite = np.isfinite(read((kind, random_rows(kind, 3, 2))).apply(cpu, rows))
    assert finite.tolist() == [[False] * 3, [True] * 3, [False] * 3]


@pytest.mark.parametrize("dtype", ["stored", "int8", "bfloat16"])
def test_types_are_stacked_and_no_dtype_rounds_a_block_again(cpu, read, dtype):
    floats = np.random.default_rng(0).standard_normal((5, 256)).astype(np.float16)
    parts = [
        ("Q4_K", random_rows("Q4_K", 21, 1)),
        ("Q4_K", random_rows("Q4_K", 3, 1)),
        ("Q6_K", random_rows("Q6_K", 17, 1)),
        ("Q5_0", random_rows("Q5_0", 2, 8)),
    ]
    matrix = read(*parts, ("float16", floats), dtype=dtype)
    expected = np.concatenate([dequantised(*part) for part in parts])
    np.testing.assert_array_equal(matrix.look_up(range(43)), expected)
    assert np.array_equal(matrix.look_up(range(43, 48)), floats) == (dtype == "stored")
    rows = np.random.default_rng(1).standard_normal((7, 256), np.float32)
    products = matrix.apply(cpu, rows)
    by_part = [rounded(rows, kind) @ dequantised(kind, stored).T for kind, stored in parts]
    np.testing.assert_allclose(products[:, :43], np.hstack(by_part), atol=1e-4)
    np.testing.assert_allclose(products[:, 43:], rows @ floats.T.astype(float), atol=0.5)


def test_rows_that_rotate_together_are_moved_half_a_head_apart(read):
    stored = random_rows("Q8_0", 18, 1)
    order = [head + row for head in (0, 6, 12) for row in (0, 2, 4, 1, 3, 5)]
    found = read(("Q8_0", stored), paired_head=6).look_up(range(18))
    np.testing.assert_array_equal(found, dequantised("Q8_0", stored)[order])


def test_bad_parts_are_refused(read):
    part = ("Q4_K", random_rows("Q4_K", 4, 1))
    for options, cause in [
        ({"inputs": 128}, "whole blocks"),
        ({"paired_head": 1}, "whole heads"),
        ({"paired_head": 6}, "whole heads"),
        ({"dtype": "Q4_0"}, "not packed as blocks"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(part, **options)


@each_kind
def test_the_samples_of_the_rust_tests_are_what_the_gguf_package_computes(kind):
    written = (gguf_blocks.SAMPLES / f"{kind}.bin").read_bytes()
    records = np.frombuffer(written, np.uint8).reshape(gguf_blocks.SAMPLE_BLOCKS, -1)
    assert written == gguf_blocks.samples(records[:, : block_sizes(kind)[1]].copy(), kind)
