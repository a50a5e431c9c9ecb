"""The Llama family in a few torch calls a layer. It is meant for CUDA, and runs on any device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from sdcp.engine.base import EngineOptions, UnsupportedModel
from sdcp.engine.checkpoint import Checkpoint, Stored
from sdcp.engine.llama_config import LlamaConfig, parse
from sdcp.engine.llama_weights import Layer, Projection, Weights, load_weights
from sdcp.engine.paging import PagedJob, PagedScorer, block_budget
from sdcp.engine.torch_attention import Batch, LayerKv, free_bytes, torch_dtype
from sdcp.engine.torch_blocks import kv_store


def load(checkpoint: Checkpoint, options: EngineOptions, device: str) -> PagedScorer:
    config = parse(checkpoint.config)
    dtype = torch_dtype(options.dtype, checkpoint.dtype or "float32", device)

    def stacked(parts: Sequence[Stored]) -> Tensor:
        return torch.cat([_read(part).to(device, dtype) for part in parts])

    try:
        weights = load_weights(checkpoint, config, stacked, stacked)
        slot = weights.norm.new_empty(1, config.kv_heads, config.head_size)
        block_bytes = len(weights.layers) * LayerKv.like(slot, slot, 1).block_bytes
        blocks = block_budget(options, config.context, block_bytes, free_bytes(device))
        kv = [LayerKv.like(slot, slot, blocks) for _ in weights.layers]
    except torch.OutOfMemoryError as error:
        raise UnsupportedModel(f"{checkpoint.folder} and its KV do not fit on {device}") from error
    model = _Llama(config, weights, kv, device)
    store = kv_store(kv, checkpoint, weights=dtype)
    return PagedScorer("fused-torch", model.forward, config.vocab, config.context, store)


def _read(tensor: Stored) -> Tensor:
    dtype = getattr(torch, tensor.dtype)
    size = math.prod(tensor.shape) * dtype.itemsize
    data = np.fromfile(tensor.file, np.uint8, size, offset=tensor.offset)
    return torch.from_numpy(data).view(dtype).view(tensor.shape)


def _project(rows: Tensor, projection: Projection[Tensor, Tensor]) -> Tensor:
    return linear(rows, projection.weights, projection.bias)


class _Llama:
    def __init__(
        self, config: LlamaConfig, weights: Weights[Tensor, Tensor], kv: list[LayerKv], device: str
    ) -> None:
        self._config = config
        self._weights = weights
        self._kv = kv
        self._device = device
        self._frequencies = torch.from_numpy(config.frequencies).to(device)

    def forward(self, jobs: Sequence[PagedJob]) -> NDArray[np.float32]:
        with torch.inference_mode():
            weights, batch = self._weights, Batch(jobs, self._device)
            hidden = weights.embedding[batch.tokens]
            turns = self._turns(batch.positions, hidden.dtype)
            for layer, kv in zip(weights.layers, self._kv, strict=True):
                attended = self._attend(layer, kv, batch, hidden, turns)
                if layer is weights.layers[-1]:
                    hidden, attended = hidden[batch.wanted], attended[batch.wanted]
                hidden += _project(attended, layer.output)
                gate, up = _project(self._norm(hidden, layer.mlp_norm), layer.gate_up).chunk(2, -1)
                hidden += _project(silu(gate) * up, layer.down)
            return linear(self._norm(hidden, weights.norm), weights.head).float().cpu().numpy()

    def _norm(self, rows: Tensor, weights: Tensor) -> Tensor:
        return rms_norm(rows, [len(weights)], weights, self._config.epsilon)

    def _turns(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """The factors of a head and of that head with its halves swapped: [2, tokens, 1, size]."""
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        turns = torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])
        return (turns * self._config.rope_gain).to(dtype)

    def _attend(
        self, layer: Layer[Tensor, Tensor], kv: LayerKv, batch: Batch, hidden: Tensor, turns: Tensor
    ) -> Tensor:
        heads, kv_heads, size = self._config.heads, self._config.kv_heads, self._config.head_size
        qkv = _project(self._norm(hidden, layer.attention_norm), layer.qkv).view(
            len(hidden), -1, size
        )
        both, value = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
        if layer.query_norm is not None and layer.key_norm is not None:
            query = self._norm(both[:, :heads], layer.query_norm)
            both = torch.cat([query, self._norm(both[:, heads:], layer.key_norm)], 1)
        both = torch.addcmul(both * turns[0], both.roll(size // 2, -1), turns[1])
        batch.store(kv, both[:, heads:], value)
        return batch.attend(kv, both[:, :heads], size**-0.5, layer.window).flatten(1)
