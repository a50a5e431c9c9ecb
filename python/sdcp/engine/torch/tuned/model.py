"""The tuned forward pass: ten kernels a layer, in a CUDA graph for each count of tokens."""

import bisect
import gc
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sdcp._native.kernels import BLOCK_TOKENS
from sdcp.engine.llama.config import LlamaConfig
from sdcp.engine.llama.weights import Projection, Weights
from sdcp.engine.paging import PagedJob
from sdcp.engine.torch.compute import Dense, rotations, upload
from sdcp.engine.torch.kv import TorchKv
from sdcp.engine.torch.tuned.attention import Attention
from sdcp.engine.torch.tuned.dense import activate, add_norm

# A pass is padded to the next of these: multiples of 8 with four significant bits. A longer one
# hides the cost of launching its kernels.
GRAPH_TOKENS = (1, 2, 4, *(n for n in range(8, 2049, 8) if n // (n & -n) < 16))

# A process can capture only one graph at a time, whichever of its engines does it.
_CAPTURING = threading.Lock()


class TunedLlama:
    """Runs passes on the current stream, and never waits for the device.

    Without CUDA, as under Triton's interpreter, a graph is a call on the same fixed buffer.
    """

    def __init__(self, config: LlamaConfig, weights: Weights[Dense, Tensor], kv: TorchKv) -> None:
        self._config, self._weights, self._kv = config, weights, kv
        self._device = weights.norm.device
        positions = torch.arange(min(config.context, kv.blocks * BLOCK_TOKENS), device=self._device)
        self._attention = Attention(config, rotations(config, positions).to(weights.norm.dtype))
        self._sizes = [size for size in GRAPH_TOKENS if size <= kv.blocks * BLOCK_TOKENS]
        length = self._attention.most_indices(self._sizes[-1])
        self._indices = positions.new_empty(length, dtype=torch.int32)
        self._graphs: dict[int, Callable[[], Tensor]] = {}

    def capture(self) -> None:
        """Records every graph. It writes to the first block of KV."""
        pool = torch.cuda.graph_pool_handle() if self._indices.is_cuda else None
        for size in reversed(self._sizes):  # so that each fits in the memory of the one before
            self._load([PagedJob([0], 0, [0], 1)], size, self._indices)
            self._graphs[size] = _record(partial(self._run, self._indices, size), pool)

    def score(self, jobs: Sequence[PagedJob], ids: Tensor | None = None) -> Tensor:
        """The logits of the wanted rows. `ids` on the device take the place of the jobs' tokens."""
        tokens = sum(len(job.tokens) for job in jobs)
        if tokens <= self._sizes[-1]:
            tokens = self._sizes[bisect.bisect_left(self._sizes, tokens)]
        graph = self._graphs.get(tokens)
        indices = self._load(jobs, tokens, self._indices if graph else None)
        if ids is not None:
            self._attention.parts(indices, tokens)[0][: len(ids)] = ids
        rows = graph() if graph else self._run(indices, tokens)
        # The output layer is launched while the graph runs, for just the rows that are wanted.
        return linear(rows[: sum(job.rows for job in jobs)], self._weights.head.weight)

    def _load(self, jobs: Sequence[PagedJob], tokens: int, out: Tensor | None) -> Tensor:
        packed = np.frombuffer(self._attention.pack(jobs, tokens), np.int32)
        return upload(packed, self._device, out)

    def _run(self, indices: Tensor, tokens: int) -> Tensor:
        def project(rows: Tensor, projection: Projection[Dense, Tensor]) -> Tensor:
            return linear(rows, projection.weights.weight, projection.bias)

        weights, epsilon = self._weights, self._config.epsilon
        ids, wanted = self._attention.parts(indices, tokens)
        hidden, part = weights.embedding.weight.index_select(0, ids), None
        for layer, kv in zip(weights.layers, self._kv.layers, strict=True):
            qkv = project(add_norm(hidden, part, layer.attention_norm, epsilon), layer.qkv)
            part = project(self._attention(qkv, layer, kv, indices), layer.output)
            gate_up = project(add_norm(hidden, part, layer.mlp_norm, epsilon), layer.gate_up)
            part = project(activate(gate_up), layer.down)
        return add_norm(hidden, part, weights.norm, epsilon).index_select(0, wanted)


def _record(run: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    """A function that replays `run`. Its result lasts until the next replay of any in the pool."""
    if pool is None:
        return run
    run()  # libraries allocate and compile on first use, which a capture forbids
    graph = torch.cuda.CUDAGraph()
    with _CAPTURING, ExitStack() as stack:
        if gc.isenabled():  # freeing another graph would spoil the capture
            gc.disable()
            stack.callback(gc.enable)
        # Another engine's thread may go on using the device meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
