"""The Llama family in a few torch calls a layer, on any device: the plain path.

On CUDA it is what the tuned path is checked against, and what serves if that check fails.
"""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from sdcp.engine.base import EngineLost, EngineOptions, Logits, UnsupportedModel
from sdcp.engine.llama.config import LlamaConfig, parse
from sdcp.engine.llama.weights import Cut, Layer, Weights, load_weights
from sdcp.engine.paging import PagedJob, PagedScorer
from sdcp.engine.torch.attention import Batch, LayerKv
from sdcp.engine.torch.compute import Dense, Packed, describe_precision, rotations, torch_dtype
from sdcp.engine.torch.kv import TorchKv, kv_budget
from sdcp.engine.torch.logits import deliver
from sdcp.errors import one_line
from sdcp.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Dense | Packed)


def load(checkpoint: Checkpoint, options: EngineOptions, device: str) -> PagedScorer:
    """Loads the tuned path if the options ask for it, and the plain one if not or if that fails."""
    config = parse(checkpoint.config, options.max_model_len)
    dtype = torch_dtype(options.dtype, checkpoint.dtype, device)
    stacked = partial(read, device=device, dtype=dtype)
    try:
        weights = load_weights(checkpoint, config, lambda cuts: Dense(stacked(cuts)), stacked)
        samples = kv_samples(config, weights.norm)
        kv = TorchKv(samples, kv_budget(options, config.context, samples, device), own_stream=True)
    except torch.OutOfMemoryError as error:
        raise UnsupportedModel(f"{checkpoint.folder} and its KV do not fit on {device}") from error
    plain = Llama(config, weights, kv)

    def forward(jobs: Sequence[PagedJob]) -> Logits:
        return deliver(plain.score(jobs), options.device_logits)

    precision, store = describe_precision(dtype, device), kv.store(checkpoint, weights=dtype)
    paged = "fused-torch", precision, forward, config.vocab, config.context, store
    if not options.tuned:
        return PagedScorer(*paged)
    began = time.monotonic()
    try:
        with kv.running():
            from sdcp.engine.torch.tuned.model import TunedLlama  # Triton may be missing
            from sdcp.engine.torch.tuned.scorer import TunedScorer, check

            tuned = TunedLlama(config, weights, kv)
            tuned.capture()
            check(tuned, plain.score, kv, config.context, config.vocab)
    except EngineLost as error:
        raise UnsupportedModel(
            f"the tuned path broke {device}; set tuned = false: {error}"
        ) from error
    except Exception as error:  # Triton, its compilers and CUDA have no one type
        log.debug("the tuned path failed", exc_info=True)
        log.error(
            "%s RUNS SLOWER, on the plain path, since the tuned one failed: %s: %s",
            *(checkpoint.folder, type(error).__name__, one_line(error)),
        )
        fallback = PagedScorer(*paged)
        fallback.engine += ", plain path"  # for the status
        return fallback
    log.info("the tuned path was built and checked in %.1f s", time.monotonic() - began)
    return TunedScorer(tuned, options.device_logits, *paged)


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

    def __init__(self, config: LlamaConfig, weights: Weights[M, Tensor], kv: TorchKv) -> None:
        self._config = config
        self._weights = weights
        self._kv = kv

    def score(self, jobs: Sequence[PagedJob]) -> Tensor:
        weights = self._weights
        batch = Batch(jobs, str(weights.norm.device))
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
        cos, sin = rotations(self._config, positions)[:, None].to(dtype).unbind(2)
        return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])

    def _attend(
        self,
        layer: Layer[M, Tensor],
        kv: LayerKv,
        batch: Batch,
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
