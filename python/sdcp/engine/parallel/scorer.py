"""One scorer over several ranks. Rank 0 alone knows the sequences; the others see only blocks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sdcp._native.kernels import BLOCK_TOKENS
from sdcp.engine.base import EngineOptions, Logits, UnsupportedModel
from sdcp.engine.llama.config import LlamaConfig, NotFused, parse
from sdcp.engine.llama.weights import load_weights, share
from sdcp.engine.paging import KvStore, PagedJob, PagedScorer
from sdcp.engine.parallel.ranks import Ranks
from sdcp.models.checkpoint import Checkpoint


class ParallelScorer(PagedScorer):
    """A `Spread` scorer. As bytes, a KV block has all ranks' heads, in a single device's order."""

    def __init__(self, ranks: Ranks, config: LlamaConfig, count: int) -> None:
        self.lost, self.close = ranks.lost, ranks.close
        self._ranks = ranks
        self._heads = [share(config.kv_heads, rank, count) for rank in range(count)]
        self._slots = 2 * len(config.windows) * BLOCK_TOKENS
        blocks = min(ranks.call("meet", ranks.store))
        precision, layout, block_bytes = ranks.call("allocate", blocks)[0]
        store = KvStore(blocks, block_bytes, layout, self._read, self._write)
        super().__init__("fused-torch", precision, self._split, config.vocab, config.context, store)

    def _split(self, jobs: Sequence[PagedJob]) -> Logits:
        logits: Logits = self._ranks.call("forward", jobs)[0]
        return logits

    def _parts(self, block: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        by_head = block.reshape(self._slots, self._heads[-1].stop, -1)
        return [by_head[:, heads.start : heads.stop] for heads in self._heads]

    def _read(self, block: int, out: NDArray[np.uint8]) -> None:
        for part, data in zip(self._parts(out), self._ranks.call("read", block), strict=True):
            part[:] = data.reshape(part.shape)

    def _write(self, block: int, data: NDArray[np.uint8]) -> None:
        self._ranks.call_each("write", [(block, part.flatten()) for part in self._parts(data)])


def load(
    checkpoint: Checkpoint, options: EngineOptions, devices: Sequence[str], packed: bool
) -> ParallelScorer:
    """Loads one rank on each device. If `packed`, the CPU kernels multiply, and not torch."""
    count = options.tensor_parallel
    try:
        config = parse(checkpoint.config, options.max_model_len)
        _check_split(config, count)
        load_weights(checkpoint, config, list, list)  # checks every shape, and reads nothing
    except NotFused:
        raise UnsupportedModel(
            "tensor_parallel splits only the Llama, Mistral, Qwen2 and Qwen3 checkpoints that the "
            f"fused path knows, and {checkpoint.folder} "
            f"(model type {checkpoint.config.get('model_type')}) needs the general one"
        ) from None
    ranks = Ranks(count)
    try:
        # Only here, so that all ranks import torch at the same time.
        from sdcp.engine.parallel.shard import Shard

        ranks.make(Shard, [(checkpoint, options, *place, packed) for place in enumerate(devices)])
        scorer = ParallelScorer(ranks, config, count)
    except BaseException:
        ranks.close()
        raise
    ranks.have_started()
    return scorer


def _check_split(config: LlamaConfig, ranks: int) -> None:
    if config.heads % config.kv_heads:
        raise UnsupportedModel("the query heads do not divide among the heads of KV")
    for count, what in (
        (config.kv_heads, "heads of KV"),
        (config.mlp_width, "units in its MLP"),
        (config.vocab, "tokens"),
    ):
        if count < ranks:
            raise UnsupportedModel(
                f"tensor_parallel is {ranks}, but the model has too few {what} for each rank "
                f"to get one: {count}"
            )
