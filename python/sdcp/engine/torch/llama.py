"""The Llama family in a few torch calls a layer. It is meant for CUDA, and runs on any device."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from sdcp.engine.base import EngineOptions, Logits, UnsupportedModel
from sdcp.engine.llama.config import LlamaConfig, parse
from sdcp.engine.llama.weights import Cut, Layer, Weights, load_weights
from sdcp.engine.paging import PagedJob, PagedScorer
from sdcp.engine.torch.attention import Batch, LayerKv
from sdcp.engine.torch.compute import Dense, Packed, describe_precision, torch_dtype
from sdcp.engine.torch.graphs import Graphs
from sdcp.engine.torch.kv import TorchKv, kv_budget
from sdcp.engine.torch.logits import deliver
from sdcp.engine.torch.tiles import FlexTiles, Shape, Tiles, begun_blocks, pack
from sdcp.models.checkpoint import Checkpoint

# Without FlexAttention a graph copies every tile's KV, padded to the longest, in each layer.
MAX_GATHERED_BLOCKS = 4096

M = TypeVar("M", bound=Dense | Packed)


def load(checkpoint: Checkpoint, options: EngineOptions, device: str) -> PagedScorer:
    config = parse(checkpoint.config)
    dtype = torch_dtype(options.dtype, checkpoint.dtype, device)
    check_flex(config, options)
    stacked = partial(read, device=device, dtype=dtype)
    try:
        weights = load_weights(checkpoint, config, lambda cuts: Dense(stacked(cuts)), stacked)
        samples = kv_samples(config, weights.norm)
        blocks = kv_budget(options, config.context, samples, device)
        kv = TorchKv(samples, blocks, options.flex_attention)
        model = Llama(config, weights, kv, options)
    except torch.OutOfMemoryError as error:
        raise UnsupportedModel(f"{checkpoint.folder} and its KV do not fit on {device}") from error
    store = kv.store(checkpoint, weights=dtype)
    precision = describe_precision(dtype, device)
    return PagedScorer("fused-torch", precision, model.forward, config.vocab, config.context, store)


def check_flex(config: LlamaConfig, options: EngineOptions) -> None:
    if options.flex_attention and config.head_size < 16:
        raise UnsupportedModel("flex_attention needs heads of at least 16 dimensions")


def read(cuts: Sequence[Cut], device: str = "cpu", dtype: torch.dtype | None = None) -> Tensor:
    """Reads cuts, and stacks their rows. With no `dtype` they stay as they are stored."""
    parts = (torch.from_numpy(cut.read()).view(getattr(torch, cut.tensor.dtype)) for cut in cuts)
    stacked = torch.cat([part.to(device, dtype) for part in parts])
    return stacked if len(cuts[0].tensor.shape) > 1 else stacked.flatten()


def kv_samples(config: LlamaConfig, like: Tensor) -> list[LayerKv]:
    """One slot of each layer's KV, with the dtype and device of `like`."""
    slot = like.new_empty(1, config.kv_heads, config.head_size)
    return [LayerKv(slot, slot)] * len(config.windows)


class Llama(Generic[M]):
    """The forward pass. Under tensor parallelism, `config` counts only this rank's heads."""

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
        if options.cuda_graphs and isinstance(head := weights.head, Dense):
            limit = math.inf if options.flex_attention else MAX_GATHERED_BLOCKS
            self._graphs = Graphs(self._run_tiles, head.weight, kv.spare_block, limit)

    def forward(self, jobs: Sequence[PagedJob]) -> Logits:
        with torch.inference_mode():
            return deliver(self.score(jobs), self._options.device_logits)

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
            hidden += self._join(layer.output.weights.apply(attended, layer.output.bias))
            normed = self._norm(hidden, layer.mlp_norm)
            gate, up = layer.gate_up.weights.apply(normed, layer.gate_up.bias).chunk(2, -1)
            hidden += self._join(layer.down.weights.apply(silu(gate) * up, layer.down.bias))
        return self._head(self._norm(hidden, weights.norm))

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._weights.embedding.look_up(tokens)

    def _join(self, part: Tensor) -> Tensor:
        """What a layer's attention or MLP adds to the rows, given the part computed here."""
        return part

    def _head(self, rows: Tensor) -> Tensor:
        return self._weights.head.apply(rows)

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
        normed = self._norm(hidden, layer.attention_norm)
        qkv = layer.qkv.weights.apply(normed, layer.qkv.bias).view(len(hidden), -1, size)
        both, value = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
        if layer.query_norm is not None and layer.key_norm is not None:
            query = self._norm(both[:, :heads], layer.query_norm)
            both = torch.cat([query, self._norm(both[:, heads:], layer.key_norm)], 1)
        both = torch.addcmul(both * cos_sin[0], both.roll(size // 2, -1), cos_sin[1])
        batch.store(kv, both[:, heads:], value)
        return batch.attend(kv, both[:, :heads], size**-0.5, layer.window).flatten(1)
