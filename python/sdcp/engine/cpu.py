"""The Llama family on the CPU: one call into Rust for each pass, and no torch."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sdcp._native import kernels
from sdcp.engine.base import EngineOptions, UnsupportedModel
from sdcp.engine.llama.config import parse
from sdcp.engine.llama.weights import Cut, load_weights
from sdcp.engine.paging import KvStore, PagedScorer, block_budget, describe_layout, host_kv_bytes
from sdcp.models.base import QUANTISED
from sdcp.models.checkpoint import Checkpoint

LAYOUT_VERSION = 1


def packed_dtype(asked: str, stored: str) -> str:
    """The type that the CPU kernels hold weights in. None is widened, or quantised again."""
    return stored if asked in ("auto", "float32") or stored in QUANTISED else asked


def describe_weights(checkpoint: Checkpoint, asked: str) -> str:
    """Names the type that the kernels convert the matrices to, or "stored" if that changes none."""
    types = {tensor.dtype for tensor in checkpoint.tensors.values() if len(tensor.shape) > 1}
    unchanged = all(packed_dtype(asked, stored) == stored for stored in types or {"stored"})
    return "stored" if unchanged else asked


def describe_rounding(cpu: kernels.Cpu) -> str:
    """Names how the kernels round. Every vector instruction set gives the bits that AVX2 does."""
    return "portable" if cpu.instruction_set == "portable" else "avx2"


def load(checkpoint: Checkpoint, options: EngineOptions, cpu: kernels.Cpu) -> PagedScorer:
    def matrix(cuts: Sequence[Cut]) -> kernels.Matrix:
        parts = [cut.tensor for cut in cuts]  # the only rank takes them whole
        places = [(p.file, p.offset, p.dtype, p.shape[0], p.paired_head) for p in parts]
        dtype = packed_dtype(options.dtype, "stored")
        return kernels.Matrix.read(cpu, places, parts[0].shape[1], dtype)

    def vector(cuts: Sequence[Cut]) -> NDArray[np.float32]:
        return np.concatenate([cut.tensor.floats() for cut in cuts])

    config = parse(checkpoint.config, options.max_model_len)
    # 16-bit KV adds far less error than weights of 8 bits or fewer do.
    types = {tensor.dtype for tensor in checkpoint.tensors.values()}
    half_kv = options.dtype == "int8" or not types.isdisjoint(QUANTISED)
    try:
        model = kernels.Llama(config, load_weights(checkpoint, config, matrix, vector), half_kv)
        blocks = block_budget(options, config.context, model.block_bytes, host_kv_bytes(options))
        kv = model.new_kv(blocks)
    except (OSError, ValueError) as error:
        raise UnsupportedModel(f"cannot load {checkpoint.folder}: {error}") from error
    weights, rounding = describe_weights(checkpoint, options.dtype), describe_rounding(cpu)
    layout = describe_layout(
        LAYOUT_VERSION,
        checkpoint,
        compute=f"float32/{rounding}",
        weights=weights,
        kv=f"{len(config.windows)}x{config.kv_heads}x{config.head_size}",
        bytes=model.block_bytes,
    )
    store = KvStore(blocks, model.block_bytes, layout, kv.read_block, kv.write_block)
    forward = partial(model.score, cpu, kv)
    precision = f"{weights}/{rounding}"
    return PagedScorer("fused-cpu", precision, forward, config.vocab, config.context, store)
