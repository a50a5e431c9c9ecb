"""The packed matrix against plain numpy."""

import numpy as np
import pytest
import torch

from sdcp._native import kernels

SHAPES = [(1, 1), (15, 17), (16, 64), (33, 65), (100, 191), (259, 1030)]
ROWS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 64, 241]
FLOATS = ["float32", "bfloat16", "float16"]


@pytest.fixture(params=kernels.instruction_sets())
def cpu(request):
    return kernels.Cpu(3, request.param)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def narrowed(weights, dtype):
    return torch.as_tensor(weights).to(getattr(torch, dtype))


def packed(cpu, weights, dtype, stored="float32"):
    rows = narrowed(weights, stored).view(torch.uint8).numpy()
    return kernels.Matrix.pack(cpu, rows, stored, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("stored", FLOATS)
def test_packing_rounds_as_torch_does(cpu, stored, dtype):
    weights = normal(37, 70)
    weights[0, :6] = [np.inf, -np.inf, np.nan, 1e-7, 1 + 2**-8, 1 + 3 * 2**-8]
    expected = narrowed(narrowed(weights, stored), dtype).float().numpy()
    np.testing.assert_array_equal(packed(cpu, weights, dtype, stored).look_up(range(37)), expected)


def test_int8_weights_are_within_half_a_step(cpu):
    weights = normal(40, 128) * np.logspace(-6, 6, 40, dtype=np.float32)[:, None]
    weights[3] = 0
    weights[:, 64:] *= 100
    error = packed(cpu, weights, "int8").look_up(range(40)) - weights
    steps = abs(weights).reshape(40, 2, 64).max(axis=2, keepdims=True) / 127
    assert (abs(error).reshape(40, 2, 64) <= 0.503 * steps).all()


@pytest.mark.parametrize("dtype", [*FLOATS, "int8"])
@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_products_match_and_ignore_the_other_rows(cpu, dtype, outputs, inputs):
    matrix, rows = packed(cpu, normal(outputs, inputs), dtype), normal(max(ROWS), inputs)
    everything = matrix.apply(cpu, rows)
    expected = rows.astype(np.float64) @ matrix.look_up(range(outputs)).T
    tolerance = (3e-4 if dtype == "int8" else 1e-5) * inputs**0.5
    np.testing.assert_allclose(everything, expected, atol=tolerance, rtol=0)
    for count in ROWS:
        first = len(rows) - count
        np.testing.assert_array_equal(matrix.apply(cpu, rows[first:]), everything[first:])


def test_int8_sums_do_not_overflow_at_the_extremes(cpu):
    matrix = packed(cpu, np.full((16, 4096), -127, np.float32), "int8")
    rows = np.outer([1, -1e30, 0], np.ones(4096)).astype(np.float32)
    np.testing.assert_allclose(matrix.apply(cpu, rows), rows[:, :16] * -127 * 4096, rtol=1e-5)


def test_parts_of_a_file_are_stacked(cpu, tmp_path):
    first, second, file = normal(21, 9), normal(30, 9).astype(np.float16), tmp_path / "weights"
    file.write_bytes(b"odd" + second.tobytes() + first.tobytes())
    parts = [(file, 3 + second.nbytes, "float32", 21, 0), (file, 3, "float16", 30, 0)]
    matrix = kernels.Matrix.read(cpu, parts, 9, "float32")
    np.testing.assert_array_equal(matrix.look_up(range(51)), np.concatenate([first, second]))
    with pytest.raises(OSError, match="fill whole buffer"):
        kernels.Matrix.read(cpu, parts, 10, "float32")


@pytest.mark.skipif("avx512" not in kernels.instruction_sets(), reason="the others pack alike")
def test_weights_packed_for_another_instruction_set_are_refused():
    matrix = packed(kernels.Cpu(1, "avx512"), normal(4, 6), "float32")
    with pytest.raises(ValueError, match="another instruction set"):
        matrix.apply(kernels.Cpu(1, "avx2"), normal(1, 6))


def test_bad_arguments_are_refused(cpu):
    matrix = packed(cpu, normal(4, 6), "float32")
    for call, cause in [
        (lambda: matrix.apply(cpu, normal(4, 3)), "do not fit"),
        (lambda: matrix.apply(cpu, normal(6, 2).T), "C-contiguous"),
        (lambda: matrix.look_up([4]), "outside the vocabulary"),
        (lambda: packed(cpu, normal(4, 6), "int4"), "no dtype int4"),
        (lambda: kernels.Matrix.read(cpu, [], 6, "float32"), "empty"),
        (lambda: kernels.Cpu(1, "avx9"), "portable"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
