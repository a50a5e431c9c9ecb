"""One rank's part of the weights, of the KV and of each pass."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from sdcp._native import kernels
from sdcp.engine.base import EngineOptions, Logits, UnsupportedModel
from sdcp.engine.cpu import describe_rounding, describe_weights
from sdcp.engine.llama.config import LlamaConfig, parse
from sdcp.engine.llama.weights import Cut, Weights, load_weights, share
from sdcp.engine.paging import KvStore, PagedJob
from sdcp.engine.parallel.collectives import Group, backend_missing
from sdcp.engine.torch.compute import Dense, Packed, describe_precision, inference, torch_dtype
from sdcp.engine.torch.kv import TorchKv, kv_budget
from sdcp.engine.torch.llama import Llama, kv_samples, read
from sdcp.engine.torch.logits import deliver
from sdcp.models.checkpoint import Checkpoint

Matrix = Dense | Packed


class Shard:
    """One rank's model. All ranks call each method together, `meet` and then `allocate` first."""

    _group: Group
    _model: "_SplitLlama"
    _store: KvStore

    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, rank: int, device: str, packed: bool
    ) -> None:
        self._checkpoint, self._options = checkpoint, options
        self._rank, self._ranks, self._device = rank, options.tensor_parallel, device
        self._config = config = parse(checkpoint.config, options.max_model_len)
        kv_heads = len(share(config.kv_heads, rank, self._ranks))
        heads = kv_heads * config.heads // config.kv_heads
        self._own = replace(config, heads=heads, kv_heads=kv_heads)  # as this rank's layers see it
        if missing := backend_missing(device):
            raise UnsupportedModel(f"tensor_parallel needs {missing}, which this torch lacks")
        self._threads = max(1, (options.threads or len(os.sched_getaffinity(0))) // self._ranks)
        self._cpu = kernels.Cpu(self._threads) if packed else None
        dtype = "float32" if packed else options.dtype
        self._dtype = torch_dtype(dtype, checkpoint.dtype, device)
        vector = partial(read, device=device, dtype=self._dtype)
        with self._running():
            weights = load_weights(checkpoint, config, self._matrix, vector, rank, self._ranks)
        self._weights = weights

    def meet(self, store: int) -> int:
        """Joins the other ranks, and returns how many blocks of KV this one has room for."""
        with self._running():
            self._group = Group(store, self._rank, self._ranks, self._device)
            # NCCL takes its buffers on first use, and the KV must leave room for them.
            self._group.gather(self._group.sum(self._weights.norm.clone()))
            self._weights.norm.cpu()
            samples = kv_samples(self._own, self._weights.norm)
            return kv_budget(self._options, self._own.context, samples, self._device, self._ranks)

    def allocate(self, blocks: int) -> tuple[str, str, int]:
        """Allocates KV. Returns the precision, and a block's layout and size with all its heads."""
        weights: object = self._dtype
        precision = describe_precision(self._dtype, self._device)
        if self._cpu:
            held = describe_weights(self._checkpoint, self._options.dtype)
            weights = precision = f"packed-{held}/{describe_rounding(self._cpu)}"
        with self._running():
            kv = self._kv(self._own, blocks)
            self._store = kv.store(self._checkpoint)
            self._model = _SplitLlama(self._own, self._weights, kv, self._group)
            whole = self._kv(self._config, 0).store(self._checkpoint, weights=weights)
        return precision, whole.layout, whole.block_bytes

    def forward(self, jobs: Sequence[PagedJob]) -> Logits | None:
        """Runs a pass, and returns when the device is done. Only rank 0 gets logits."""
        with self._running():
            logits = self._model.score(jobs)
            if self._rank == 0:
                return deliver(logits, self._options.device_logits and not self._cpu)
            if logits.is_cuda:
                torch.cuda.current_stream().synchronize()
            return None

    def read(self, block: int) -> NDArray[np.uint8]:
        out = np.empty(self._store.block_bytes, np.uint8)
        with self._running():
            self._store.read(block, out)
        return out

    def write(self, block: int, data: NDArray[np.uint8]) -> None:
        with self._running():
            self._store.write(block, data)

    def abort(self) -> None:
        """Makes a pass that waits for the other ranks give up. Any thread may call it."""
        if hasattr(self, "_group"):
            self._group.abort()

    def _kv(self, config: LlamaConfig, blocks: int) -> TorchKv:
        return TorchKv(kv_samples(config, self._weights.norm), blocks)

    @contextmanager
    def _running(self) -> Iterator[None]:
        device = self._device
        on_device = nullcontext() if device == "cpu" else torch.cuda.device(device)
        try:
            with inference(self._cpu, self._threads), on_device:
                yield
        except torch.OutOfMemoryError as error:
            raise UnsupportedModel(
                f"its part of {self._checkpoint.folder}, with KV, does not fit on {device}"
            ) from error

    def _matrix(self, cuts: Sequence[Cut]) -> Matrix:
        if self._cpu is None:
            return Dense(read(cuts, self._device, self._dtype))
        return Packed(read(cuts), self._cpu, self._options.dtype)


class _SplitLlama(Llama[Matrix]):
    def __init__(
        self, config: LlamaConfig, weights: Weights[Matrix, Tensor], kv: TorchKv, group: Group
    ) -> None:
        super().__init__(config, weights, kv)
        self._group = group
        self._vocabs = [share(config.vocab, rank, group.size) for rank in range(group.size)]

    def _embed(self, tokens: Tensor) -> Tensor:
        own = self._vocabs[self._group.rank]
        nearest = tokens.clamp(own.start, own.stop - 1)
        rows = self._weights.embedding.look_up(nearest - own.start)
        return self._group.sum(rows.masked_fill_((nearest != tokens)[:, None], 0))

    def _join(self, part: Tensor) -> Tensor:
        return self._group.sum(part)

    def _head(self, rows: Tensor) -> Tensor:
        own = self._weights.head.apply(rows)
        parts = self._group.gather(pad(own, (0, max(map(len, self._vocabs)) - own.shape[1])))
        if not parts:
            return own
        pairs = zip(parts, self._vocabs, strict=True)
        return torch.cat([part[:, : len(vocab)] for part, vocab in pairs], 1)
