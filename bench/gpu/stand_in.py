"""Engines that stand in for the tuned path on an H100: they sleep for as long as its graphs took.

They page and publish KV as it does, and pick the tokens that the plan dictates. They launch
nothing, so they leave out the host's time in torch, and its waits for the GIL there.
"""

import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from bench.gpu.plan import PLANS, WEIGHT_BYTES, Shape
from sdcp.engine.base import EngineOptions, Job, Logits
from sdcp.engine.paging import KvStore, PagedJob, PagedScorer
from sdcp.engine.torch.logits import PassLogits, TorchLogits

PLAN = PLANS["cuda"]
# Fitted to the target's graphs: 6.0 ms for one stream; at 2k of context 7.7 for 16 streams, 8.2
# with 4 rows each, and 12.2 for 64.
_TARGET_S, _DRAFT_S = 0.006, 0.00125
_BYTES_PER_S = 3.019e12
_ROW_S, _PREFILL_ROW_S = 1e-5, 2.7e-5  # of the target; a pass takes the longer of the two
_BLOCKS = 20_000
_CARD = threading.Lock()  # two engines gain nothing at once, since both are bound by bandwidth


def _unused(*_: object) -> NoReturn:
    raise NotImplementedError


class _StandIn(PagedScorer):
    device = "cuda"

    def __init__(self, shape: Shape, weights_s: float, following: Mapping[int, int]) -> None:
        self._position_bytes = shape.layers * 2 * shape.kv_width * WEIGHT_BYTES
        self._size = shape.parameters / PLAN.target.parameters
        self._weights_s, self._following = weights_s, following
        block_bytes = self.block_tokens * self._position_bytes
        kv = np.ones(2 * block_bytes, np.uint8)
        store = KvStore(_BLOCKS, block_bytes, "", _unused, _unused, lambda _: lambda: kv)
        super().__init__("stand-in", "", _unused, shape.vocab, 1 << 17, store)

    def _wait(self, placed: Sequence[PagedJob], steps: int) -> None:
        rows = sum(len(job.tokens) for job in placed)
        reads = sum(job.start * (job.rows if steps > 1 else 1) for job in placed)
        kv_s = reads * self._position_bytes / _BYTES_PER_S
        bound_s = steps * self._weights_s + kv_s + self._size * rows * _ROW_S
        with _CARD:
            time.sleep(max(bound_s, self._size * rows * _PREFILL_ROW_S))

    def _score(self, jobs: Sequence[Job], placed: Sequence[PagedJob]) -> Logits:
        self._wait(placed, 1)
        before = [token for job in jobs for token in job.tokens[len(job.tokens) - job.rows :]]
        best = np.array([self._following.get(token, token) for token in before], np.int64)
        rows = torch.zeros(1).expand(len(best), self.vocab)
        whole = PassLogits(rows, (best, np.ones(len(best), np.float32)))
        return TorchLogits(whole, range(len(best)))

    def score_drafting(self, jobs: Sequence[Job]) -> NDArray[np.float32]:
        return self._pass(jobs, self._draft)

    def _draft(self, jobs: Sequence[Job], placed: Sequence[PagedJob]) -> NDArray[np.float32]:
        self._wait(placed, max(1, *(job.rows for job in jobs)))
        picks = []
        for job in jobs:
            token = job.tokens[-job.rows]
            for _ in range(job.rows):
                picks.append((token := self._following.get(token, token), 1))
        return np.array(picks, np.float32).reshape(-1, 2)


def target(_folder: Path, _options: EngineOptions) -> PagedScorer:
    return _StandIn(PLAN.target, _TARGET_S, PLAN.target_next)


def draft(_folder: Path, _options: EngineOptions) -> PagedScorer:
    return _StandIn(PLAN.draft, _DRAFT_S, PLAN.draft_next)
