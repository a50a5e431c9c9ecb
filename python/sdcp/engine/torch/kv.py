"""The KV of the torch paths. As bytes, a block is each layer's keys, then its values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp._native.kernels import BLOCK_TOKENS
from sdcp.engine.base import EngineLost, EngineOptions, UnsupportedModel
from sdcp.engine.paging import KvStore, block_budget, describe_layout, host_kv_bytes
from sdcp.engine.torch.attention import LayerKv
from sdcp.engine.torch.compute import upload
from sdcp.errors import one_line
from sdcp.models.checkpoint import Checkpoint

LAYOUT_VERSION = 1
_USABLE = 0.9  # of a GPU, for weights and KV; the rest is for passes and CUDA itself
_LEAST_FREE, _LEAST_FREE_BYTES = 0.03, 1 << 30  # for passes, whatever else has taken of it


def kv_budget(
    options: EngineOptions, context: int, samples: Sequence[LayerKv], device: str, ranks: int = 1
) -> int:
    """How many blocks to give a `TorchKv` of `samples`. On the CPU, the ranks share the memory."""
    if device == "cpu":
        kv_bytes = host_kv_bytes(options) / ranks
    else:
        torch.cuda.empty_cache()  # of what loading needed
        free, total = torch.cuda.mem_get_info(device)
        weights = options.device_weight_bytes or torch.cuda.memory_allocated(device)
        spare = free - max(_LEAST_FREE * total, _LEAST_FREE_BYTES)
        kv_bytes = min(options.device_kv_share * (_USABLE * total - weights), spare)
        if kv_bytes <= 0 and not options.kv_tokens:
            raise UnsupportedModel(
                f"{device} has no room for KV: of its {total / 1e9:.1f} GB, the weights take "
                f"{weights / 1e9:.1f} and {free / 1e9:.1f} are free; set kv_tokens for its engines"
            )
    return block_budget(options, context, sum(layer.block_bytes for layer in samples), kv_bytes)


def _on(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else torch.cuda.stream(stream)


class TorchKv:
    """The KV cache, with `blocks` blocks for each layer of `samples`, and the stream that uses it.

    With `own_stream`, an engine on a GPU does not wait for others in its process.
    """

    def __init__(self, samples: Sequence[LayerKv], blocks: int, own_stream: bool = False) -> None:
        self.blocks = blocks
        runs = groupby(side.shape[1:] for layer in samples for side in layer)
        # Sides of one shape share a tensor, so that a block is usually copied in one call.
        self._slabs = [
            samples[0].keys.new_empty(len(list(run)), blocks, BLOCK_TOKENS, *shape)
            for shape, run in runs
        ]
        self._bytes = [slab.flatten(2).view(torch.uint8) for slab in self._slabs]
        sides = [side for slab in self._slabs for side in slab.flatten(1, 2)]
        self.layers = [LayerKv(*pair) for pair in zip(sides[::2], sides[1::2], strict=True)]
        self._block_bytes = sum(layer.block_bytes for layer in samples)
        self._device = device = self._slabs[0].device
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the weights were loaded on another stream
            self._stream = (torch.cuda.Stream if own_stream else torch.cuda.default_stream)(device)
            self._copying = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enters its stream, and raises EngineLost for an error that CUDA will not recover from."""
        try:
            with torch.inference_mode(), _on(self._stream):
                yield
        except RuntimeError as error:
            try:
                if self._stream is not None:
                    self._stream.synchronize()
            except RuntimeError:
                lost = EngineLost(f"{self._device} has failed: {one_line(error)}")
                lost.raised = True
                raise lost from error
            raise

    def fill(self, blocks: list[int], value: float) -> None:
        for slab in self._slabs:
            slab[:, blocks] = value

    def store(self, checkpoint: Checkpoint, **facts: object) -> KvStore:
        layout = describe_layout(
            LAYOUT_VERSION,
            checkpoint,
            compute=f"{self._slabs[0].dtype}/{self._slabs[0].device.type}",
            kv="+".join(f"{len(slab)}x{slab.shape[3]}x{slab.shape[4]}" for slab in self._slabs),
            **facts,
        )
        snapshot = None if self._stream is None else self._snapshot
        return KvStore(
            self.blocks, self._block_bytes, layout, self._read, self._write, snapshot, self.running
        )

    # numpy copies strided bytes several times as fast as torch, and starts no threads.
    def _read(self, block: int, out: NDArray[np.uint8]) -> None:
        if self._stream is not None:
            np.copyto(out, self._snapshot([block])())
            return
        for inside, part in self._parts(block):
            np.copyto(out[part].reshape(inside.shape), inside.numpy())

    def _write(self, block: int, data: NDArray[np.uint8]) -> None:
        with self.running():
            for inside, part in self._parts(block):
                if inside.is_cpu:
                    np.copyto(inside.numpy(), data[part].reshape(inside.shape))
                else:
                    inside.copy_(upload(data[part], self._device).view_as(inside))

    def _snapshot(self, blocks: list[int]) -> Callable[[], NDArray[np.uint8]]:
        """Gathers the blocks between two passes, and copies them out beside the next."""
        with self.running():
            gathered = torch.cat(
                [slab[:, block].flatten() for block in blocks for slab in self._bytes]
            )
            self._copying.wait_stream(torch.cuda.current_stream())
            with _on(self._copying):
                copy = gathered.to("cpu", non_blocking=True)  # which pins it
                gathered.record_stream(self._copying)
                done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
                done.record()

        def finish() -> NDArray[np.uint8]:
            done.synchronize()
            return copy.numpy()

        return finish

    def _parts(self, block: int) -> Iterator[tuple[Tensor, slice]]:
        """A block's bytes in each slab, and their place among all of them."""
        at = 0
        for slab in self._bytes:
            yield slab[:, block], slice(at, at := at + slab[:, block].nbytes)
