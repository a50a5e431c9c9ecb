"""One rank's part of the weights, of the KV and of each pass."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, pad

from sdcp._native import kernels
from sdcp.engine.base import EngineOptions, Logits, UnsupportedModel
from sdcp.engine.cpu import packed_dtype
from sdcp.engine.llama.config import LlamaConfig, parse
from sdcp.engine.llama.weights import Projection, Weights, load_weights
from sdcp.engine.paging import KvStore, PagedJob, block_budget
from sdcp.engine.parallel import split
from sdcp.engine.parallel.collectives import Group, backend_missing
from sdcp.engine.parallel.split import Parts
from sdcp.engine.torch.attention import LayerKv, free_bytes, torch_dtype
from sdcp.engine.torch.kv import TorchKv
from sdcp.engine.torch.llama import Llama, check_flex
from sdcp.engine.torch.logits import deliver
from sdcp.models.checkpoint import Checkpoint


class Matrix(NamedTuple):
    """A weight matrix, held by torch or by the CPU kernels."""

    apply: Callable[[Tensor, Tensor | None], Tensor]  # to rows, with a bias
    look_up: Callable[[Tensor], Tensor]


class Place(NamedTuple):
    """Which rank a shard is, and where it runs."""

    rank: int
    ranks: int
    device: str
    packed: bool  # on the CPU, whether the Rust kernel multiplies, or torch as on a GPU


class Shard:
    """One rank's model. All ranks call each method together, `meet` and then `allocate` first."""

    _group: Group
    _model: "_SplitLlama"
    _store: KvStore

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, place: Place) -> None:
        self._checkpoint, self._options, self._place = checkpoint, options, place
        self._config = parse(checkpoint.config)
        check_flex(self._config, options)
        if missing := backend_missing(place.device):
            raise UnsupportedModel(f"tensor_parallel needs {missing}, which this torch lacks")
        self._threads = max(1, (options.threads or len(os.sched_getaffinity(0))) // place.ranks)
        self._cpu = kernels.Cpu(self._threads) if place.packed else None
        self._dtype = torch_dtype(
            "float32" if place.packed else options.dtype,
            checkpoint.dtype or "float32",
            place.device,
        )
        stored: Weights[Parts, Parts] = load_weights(checkpoint, self._config, list, list)
        with self._running():
            self._weights = split.load_share(
                stored, self._config, place.rank, place.ranks, self._matrix, self._vector
            )

    def meet(self, store: int) -> int:
        """Joins the other ranks, and returns how many blocks of KV this one has room for."""
        rank, ranks, device, _ = self._place
        with self._running():
            self._group = Group(store, rank, ranks, device)
            # NCCL takes its buffers on first use, and the KV must leave room for them.
            self._group.gather(self._group.sum(self._weights.norm.clone()))
            self._weights.norm.cpu()
            free = free_bytes(device) // (ranks if device == "cpu" else 1)
            block_bytes = self._kv(self._own.kv_heads, 0).store(self._checkpoint).block_bytes
        return block_budget(self._options, self._config.context, block_bytes, free)

    def allocate(self, blocks: int) -> tuple[str, int]:
        """Allocates KV, and returns the layout and size of a block with all ranks' heads."""
        packed = f"packed-{packed_dtype(self._options.dtype, 'stored')}"
        with self._running():
            kv = self._kv(self._own.kv_heads, blocks)
            self._store = kv.store(self._checkpoint)
            self._model = _SplitLlama(self._own, self._weights, kv, self._options, self._group)
            whole = self._kv(self._config.kv_heads, 0).store(
                self._checkpoint, weights=packed if self._cpu else self._dtype
            )
        return whole.layout, whole.block_bytes

    def forward(self, jobs: Sequence[PagedJob]) -> Logits | None:
        """Runs a pass, and returns when the device is done. Only rank 0 gets logits."""
        with self._running():
            logits = self._model.score(jobs)
            if self._place.rank == 0:
                return deliver(logits, self._options.device_logits and not self._place.packed)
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

    @property
    def _own(self) -> LlamaConfig:
        return split.narrowed(self._config, self._place.rank, self._place.ranks)

    def _kv(self, heads: int, blocks: int) -> TorchKv:
        slot = self._weights.norm.new_empty(1, heads, self._config.head_size)
        layers = [LayerKv(slot, slot)] * len(self._weights.layers)
        return TorchKv(layers, blocks, self._options.flex_attention)

    @contextmanager
    def _running(self) -> Iterator[None]:
        device, before = self._place.device, torch.get_num_threads()
        # torch's idle threads spin, and would take the cores from the kernels' pool.
        torch.set_num_threads(1 if self._cpu else self._threads)
        try:
            with (
                torch.inference_mode(),
                nullcontext() if device == "cpu" else torch.cuda.device(device),
            ):
                yield
        except torch.OutOfMemoryError as error:
            raise UnsupportedModel(
                f"its part of {self._checkpoint.folder}, with KV, does not fit on {device}"
            ) from error
        finally:
            torch.set_num_threads(before)

    def _tensor(self, cuts: split.Cuts) -> Tensor:
        return torch.cat([_read(cut).to(self._place.device, self._dtype) for cut in cuts])

    def _vector(self, cuts: split.Cuts) -> Tensor:
        return self._tensor(cuts).flatten()

    def _matrix(self, cuts: split.Cuts) -> Matrix:
        if (cpu := self._cpu) is None:
            weights = self._tensor(cuts)
            return Matrix(lambda rows, bias: linear(rows, weights, bias), weights.__getitem__)
        joined = torch.cat([_read(cut) for cut in cuts])
        stored = str(joined.dtype).removeprefix("torch.")
        dtype = packed_dtype(self._options.dtype, stored)
        packed = kernels.Matrix.pack(cpu, joined.view(torch.uint8).numpy(), stored, dtype)

        def apply(rows: Tensor, bias: Tensor | None) -> Tensor:
            out = torch.from_numpy(packed.apply(cpu, rows.contiguous().numpy()))
            return out if bias is None else out.add_(bias)

        return Matrix(apply, lambda rows: torch.from_numpy(packed.look_up(rows.tolist())))


def _read(cut: split.Cut) -> Tensor:
    return torch.from_numpy(cut.read()).view(getattr(torch, cut.tensor.dtype))


class _SplitLlama(Llama[Matrix]):
    def __init__(
        self,
        config: LlamaConfig,
        weights: Weights[Matrix, Tensor],
        kv: TorchKv,
        options: EngineOptions,
        group: Group,
    ) -> None:
        super().__init__(config, weights, kv, options)
        self._group = group
        self._vocabs = [split.share(config.vocab, rank, group.size) for rank in range(group.size)]

    def _embed(self, tokens: Tensor) -> Tensor:
        own = self._vocabs[self._group.rank]
        nearest = tokens.clamp(own.start, own.stop - 1)
        rows = self._weights.embedding.look_up(nearest - own.start)
        return self._group.sum(rows.masked_fill_((nearest != tokens)[:, None], 0))

    def _project(self, rows: Tensor, projection: Projection[Matrix, Tensor]) -> Tensor:
        return projection.weights.apply(rows, projection.bias)

    def _join(self, part: Tensor) -> Tensor:
        return self._group.sum(part)

    def _head(self, rows: Tensor) -> Tensor:
        own = self._weights.head.apply(rows, None)
        parts = self._group.gather(pad(own, (0, max(map(len, self._vocabs)) - own.shape[1])))
        if not parts:
            return own
        pairs = zip(parts, self._vocabs, strict=True)
        return torch.cat([part[:, : len(vocab)] for part, vocab in pairs], 1)
