"""Random blocks of GGUF's quantised types, and the samples of them that the Rust tests read.

python -m tests.support.gguf_blocks  # writes the samples again
"""

from pathlib import Path

import gguf
import numpy as np

SAMPLES = Path(__file__).parents[2] / "rust/kernels/tests/awkward/samples"
SAMPLE_BLOCKS = 5
# Where each type keeps its float16 fields. Every other bit may have any value.
HALVES = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
}


def block_sizes(kind):
    """The weights and the bytes of a block."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def dequantised(kind, rows):
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])


def random_rows(kind, rows, blocks):
    """The bytes of rows of so many blocks, whose weights are of order one."""
    random = np.random.default_rng([rows, blocks])
    stored = random.integers(256, size=(rows * blocks, block_sizes(kind)[1]), dtype=np.uint8)

    def scale(values):
        for at, halves in zip(HALVES[kind], values, strict=True):
            stored[:, at : at + 2] = halves.astype(np.float16)[:, None].view(np.uint8)

    factors = random.uniform(-1, 1, (len(HALVES[kind]), len(stored)))
    scale(factors)
    scale(factors / abs(dequantised(kind, stored)).max(axis=1))
    return stored.reshape(rows, -1)


def samples(blocks, kind):
    """Each block's bytes, followed by its weights as the gguf package computes them."""
    return np.hstack([blocks, dequantised(kind, blocks).astype("<f4").view(np.uint8)]).tobytes()


if __name__ == "__main__":
    SAMPLES.mkdir(exist_ok=True)
    for name in HALVES:
        (SAMPLES / f"{name}.bin").write_bytes(samples(random_rows(name, SAMPLE_BLOCKS, 1), name))
