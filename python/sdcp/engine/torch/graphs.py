"""Runs short passes as CUDA graphs, one for each bucket of shapes.

On the CPU a replay is an ordinary call that reads and writes the same fixed buffers.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sdcp.engine.paging import PagedJob
from sdcp.engine.torch.tiles import Shape, pack

MAX_GRAPHS = 128
MAX_TOKENS = 512  # longer passes hide the cost of launching kernels
MIN_TOKENS = 8
MIN_WIDTH = 16

# A process can capture only one graph at a time, whichever of its engines does it.
_CAPTURING = threading.Lock()


class _Graph(NamedTuple):
    indices: Tensor
    replay: Callable[[], object]


def bucket(shape: Shape) -> Shape:
    def rounded(count: int, least: int) -> int:
        return max(least, 1 << (count - 1).bit_length())

    tokens = rounded(shape.tokens, MIN_TOKENS)
    return Shape(tokens, tokens, rounded(shape.tiles, 1), rounded(shape.width, MIN_WIDTH))


class Graphs:
    """Captures and replays `run`, which maps packed indices to logits and must be idempotent."""

    def __init__(
        self,
        run: Callable[[Tensor, Shape], Tensor],
        head: Tensor,
        spare_block: int,
        max_tile_blocks: float,
    ) -> None:
        self._run = run
        self._spare_block = spare_block
        self._max_tile_blocks = max_tile_blocks
        self._graphs: dict[Shape, _Graph] = {}
        # With one output for all graphs, none keeps memory of the pool that they share.
        self._logits = head.new_empty(MAX_TOKENS, len(head))
        if head.is_cuda:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(head.device)  # type: ignore[no-untyped-call]

    def score(self, jobs: Sequence[PagedJob]) -> Tensor | None:
        """Replays the graph for these jobs. None if they are too large, or no graph is left."""
        exact = Shape.of(jobs)
        shape = bucket(exact)
        if shape.tokens > MAX_TOKENS or shape.tiles * shape.width > self._max_tile_blocks:
            return None
        if shape not in self._graphs and len(self._graphs) >= MAX_GRAPHS:
            return None
        packed = torch.from_numpy(pack(jobs, shape, self._spare_block))
        if shape not in self._graphs:
            self._graphs[shape] = self._record(packed.to(self._logits.device, copy=True), shape)
        graph = self._graphs[shape]
        graph.indices.copy_(packed)
        graph.replay()
        return self._logits[: exact.rows].clone()

    def _record(self, indices: Tensor, shape: Shape) -> _Graph:
        def step() -> None:
            self._logits[: shape.rows] = self._run(indices, shape)

        if not indices.is_cuda:
            return _Graph(indices, step)
        with _CAPTURING, torch.cuda.device(indices.device):
            graph, stream = torch.cuda.CUDAGraph(), self._stream
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # libraries allocate and compile on first use, which a capture forbids
            # Another engine's thread may go on using the device meanwhile.
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                step()
            torch.cuda.current_stream().wait_stream(stream)
        return _Graph(indices, graph.replay)
