"""The Llama family in a few torch calls a layer. It is meant for CUDA, and runs on any device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from sdcp.engine.base import EngineOptions, Logits, UnsupportedModel
from sdcp.engine.llama.config import LlamaConfig, parse
from sdcp.engine.llama.weights import Layer, M, Projection, Weights, load_weights
from sdcp.engine.paging import PagedJob, PagedScorer, block_budget
from sdcp.engine.torch.attention import Batch, LayerKv, free_bytes, torch_dtype
from sdcp.engine.torch.graphs import Graphs
from sdcp.engine.torch.kv import TorchKv
from sdcp.engine.torch.logits import deliver
from sdcp.engine.torch.tiles import FlexTiles, Shape, Tiles, begun_blocks, pack
from sdcp.models.checkpoint import Checkpoint, Stored

# Without FlexAttention a graph copies every tile's KV, padded to the longest, in each layer.
MAX_GATHERED_BLOCKS = 4096


def load(checkpoint: Checkpoint, options: EngineOptions, device: str) -> PagedScorer:
    config = parse(checkpoint.config)
    dtype = torch_dtype(options.dtype, checkpoint.dtype or "float32", device)
    check_flex(config, options)

    def stacked(parts: Sequence[Stored]) -> Tensor:
        return torch.cat([_read(part).to(device, dtype) for part in parts])

    try:
        weights = load_weights(checkpoint, config, stacked, stacked)
        slot = weights.norm.new_empty(1, config.kv_heads, config.head_size)
        block_bytes = len(weights.layers) * LayerKv.like(slot, slot, 1).block_bytes
        blocks = block_budget(options, config.context, block_bytes, free_bytes(device))
        kv = TorchKv([LayerKv(slot, slot)] * len(weights.layers), blocks, options.flex_attention)
        model = _WholeLlama(config, weights, kv, options)
    except torch.OutOfMemoryError as error:
        raise UnsupportedModel(f"{checkpoint.folder} and its KV do not fit on {device}") from error
    store = kv.store(checkpoint, weights=dtype)
    return PagedScorer("fused-torch", model.forward, config.vocab, config.context, store)


def check_flex(config: LlamaConfig, options: EngineOptions) -> None:
    if options.flex_attention and config.head_size < 16:
        raise UnsupportedModel("flex_attention needs heads of at least 16 dimensions")


def _read(tensor: Stored) -> Tensor:
    dtype = getattr(torch, tensor.dtype)
    size = math.prod(tensor.shape) * dtype.itemsize
    data = np.fromfile(tensor.file, np.uint8, size, offset=tensor.offset)
    return torch.from_numpy(data).view(dtype).view(tensor.shape)


class Llama(ABC, Generic[M]):
    """The forward pass, however the matrices are held. `config` counts only this rank's heads."""

    def __init__(
        self, config: LlamaConfig, weights: Weights[M, Tensor], kv: TorchKv, options: EngineOptions
    ) -> None:
        self._config = config
        self._weights = weights
        self._options = options
        self._device = weights.norm.device
        self._frequencies = torch.from_numpy(config.frequencies).to(self._device)
        self._kv = kv
        self._graphs: Graphs | None = None

    @abstractmethod
    def _embed(self, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def _project(self, rows: Tensor, projection: Projection[M, Tensor]) -> Tensor: ...

    @abstractmethod
    def _join(self, part: Tensor) -> Tensor:
        """What a layer's attention or MLP adds to the rows, given the part computed here."""

    @abstractmethod
    def _head(self, rows: Tensor) -> Tensor: ...

    def score(self, jobs: Sequence[PagedJob]) -> Tensor:
        if self._options.flex_attention and (begun := begun_blocks(jobs)):
            self._kv.clear(begun)  # a NaN from their last holder would survive the mask
        if self._graphs and (logits := self._graphs.score(jobs)) is not None:
            return logits
        if not self._options.flex_attention:
            return self._run(Batch(jobs, str(self._device)))
        shape = Shape.of(jobs)
        packed = torch.from_numpy(pack(jobs, shape, self._kv.spare_block))
        return self._run_tiles(packed.to(self._device), shape)

    def _run_tiles(self, packed: Tensor, shape: Shape) -> Tensor:
        return self._run((FlexTiles if self._options.flex_attention else Tiles)(packed, shape))

    def _run(self, batch: Batch | Tiles) -> Tensor:
        weights = self._weights
        hidden = self._embed(batch.tokens)
        cos_sin = self._cos_sin(batch.positions, hidden.dtype)
        for layer, kv in zip(weights.layers, self._kv.layers, strict=True):
            attended = self._attend(layer, kv, batch, hidden, cos_sin)
            if layer is weights.layers[-1]:
                hidden, attended = hidden[batch.wanted], attended[batch.wanted]
            hidden += self._join(self._project(attended, layer.output))
            gate, up = self._project(self._norm(hidden, layer.mlp_norm), layer.gate_up).chunk(2, -1)
            hidden += self._join(self._project(silu(gate) * up, layer.down))
        return self._head(self._norm(hidden, weights.norm))

    def _norm(self, rows: Tensor, weights: Tensor) -> Tensor:
        return rms_norm(rows, [len(weights)], weights, self._config.epsilon)

    def _cos_sin(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """The factors of a head and of that head with its halves swapped: [2, tokens, 1, size]."""
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        cos_sin = torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])
        return (cos_sin * self._config.rope_gain).to(dtype)

    def _attend(
        self,
        layer: Layer[M, Tensor],
        kv: LayerKv,
        batch: Batch | Tiles,
        hidden: Tensor,
        cos_sin: Tensor,
    ) -> Tensor:
        heads, kv_heads, size = self._config.heads, self._config.kv_heads, self._config.head_size
        qkv = self._project(self._norm(hidden, layer.attention_norm), layer.qkv).view(
            len(hidden), -1, size
        )
        both, value = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
        if layer.query_norm is not None and layer.key_norm is not None:
            query = self._norm(both[:, :heads], layer.query_norm)
            both = torch.cat([query, self._norm(both[:, heads:], layer.key_norm)], 1)
        both = torch.addcmul(both * cos_sin[0], both.roll(size // 2, -1), cos_sin[1])
        batch.store(kv, both[:, heads:], value)
        return batch.attend(kv, both[:, :heads], size**-0.5, layer.window).flatten(1)


class _WholeLlama(Llama[Tensor]):
    def __init__(
        self,
        config: LlamaConfig,
        weights: Weights[Tensor, Tensor],
        kv: TorchKv,
        options: EngineOptions,
    ) -> None:
        super().__init__(config, weights, kv, options)
        if options.cuda_graphs:
            limit = math.inf if options.flex_attention else MAX_GATHERED_BLOCKS
            self._graphs = Graphs(self._run_tiles, weights.head, kv.spare_block, limit)

    def forward(self, jobs: Sequence[PagedJob]) -> Logits:
        with torch.inference_mode():
            return deliver(self.score(jobs), self._options.device_logits)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._weights.embedding[tokens]

    def _project(self, rows: Tensor, projection: Projection[Tensor, Tensor]) -> Tensor:
        return linear(rows, projection.weights, projection.bias)

    def _join(self, part: Tensor) -> Tensor:
        return part

    def _head(self, rows: Tensor) -> Tensor:
        return linear(rows, self._weights.head)
