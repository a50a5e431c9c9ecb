"""The `Scorer` of the tuned path, and the check that it must pass before it serves."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp._native import sampling
from sdcp._native.kernels import BLOCK_TOKENS
from sdcp.engine.base import Coupling, Job, Logits
from sdcp.engine.paging import PagedJob, PagedScorer, blocks_for
from sdcp.engine.torch.compute import fetch
from sdcp.engine.torch.kv import TorchKv
from sdcp.engine.torch.logits import PassLogits, TorchLogits, deliver
from sdcp.engine.torch.tuned.model import TunedLlama
from sdcp.engine.torch.tuned.picks import pick

# The error of a pass's median row, against the spread of its logits. SmolLM2-135M is off by 0.03
# in bfloat16, and by 0.47 without a fifth of its context.
_TOLERANCE = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.15}
CHECKED_TOKENS = 300


class Disagreement(Exception):
    """The tuned path does not compute what the plain one does."""


class TunedScorer(PagedScorer):
    """A `PagedScorer` that is also `Drafts`. A call waits for the device once, at its end."""

    def __init__(self, model: TunedLlama, device_logits: bool, *paged: Any) -> None:
        super().__init__(*paged)
        self._model, self._device_logits = model, device_logits

    def _score(self, jobs: Sequence[Job], placed: Sequence[PagedJob]) -> Logits:
        logits = self._model.score(placed)
        if not self._device_logits:
            return deliver(logits, keep_on_device=False)
        rules = [
            job.coupling and (job.coupling, job.start + len(job.tokens) - before)
            for job in jobs
            for before in reversed(range(job.rows))
        ]
        picks = fetch(pick(logits, rules))
        ids = picks[:, ::2].astype(np.int64)
        coupled = [
            rule and (rule[0], id_) for rule, id_ in zip(rules, ids[:, 1].tolist(), strict=True)
        ]
        return TorchLogits(PassLogits(logits, (ids[:, 0], picks[:, 1]), coupled), range(len(picks)))

    def score_drafting(self, jobs: Sequence[Job]) -> NDArray[np.float32]:
        return self._pass(jobs, self._draft)

    def _draft(self, jobs: Sequence[Job], placed: Sequence[PagedJob]) -> NDArray[np.float32]:
        # Longest first, so that the jobs of each step are the first of the step before.
        order = sorted(range(len(jobs)), key=lambda index: -jobs[index].rows)
        steps: list[Tensor] = []
        for step in range(max(1, jobs[order[0]].rows)):
            parts, rules = [], []
            for index in order:
                (blocks, start, tokens, rows), coupling = placed[index], jobs[index].coupling
                known = len(tokens) - max(0, rows - 1)
                if step == 0:
                    parts.append(PagedJob(blocks, start, tokens[:known], min(rows, 1)))
                elif step < rows:
                    parts.append(PagedJob(blocks, start + known + step - 1, [0], 1))
                if step < rows:
                    rules.append(coupling and (coupling, start + known + step))
            ids = steps[-1][: len(parts), 0] if steps else None
            steps.append(pick(self._model.score(parts, ids), rules)[:, 2:])
        firsts = np.cumsum([0, *(job.rows for job in jobs)])
        places = [firsts[order[: len(picks)]] + step for step, picks in enumerate(steps)]
        return fetch(torch.cat(steps))[np.concatenate(places).argsort()]


def check(
    model: TunedLlama,
    plain: Callable[[Sequence[PagedJob]], Tensor],
    kv: TorchKv,
    longest: int,
    vocab: int,
) -> None:
    """Scores a few seeded passes on both paths, and raises Disagreement. It overwrites some KV."""
    random = np.random.default_rng(0)
    blocks = random.permutation(min(kv.blocks, blocks_for(CHECKED_TOKENS) + 1)).tolist()
    others = [PagedJob([blocks.pop()], 0, [0], 1)] if len(blocks) > 1 else []
    length = min(CHECKED_TOKENS, longest, len(blocks) * BLOCK_TOKENS)
    tokens = random.integers(vocab, size=length).tolist()
    ends = sorted({0, *(max(1, length - rest) for rest in (28, 8, 3, 2, 1, 0))})
    passes = [
        [PagedJob(blocks[: blocks_for(end)], start, tokens[start:end], min(end - start, 8))]
        for start, end in pairwise(ends)
    ]
    passes[-1] = others + passes[-1]
    results = []
    for score in (plain, model.score):
        kv.fill(blocks + [job.blocks[0] for job in others], torch.nan)
        results.append([score(jobs) for jobs in passes])
    for number, (expected, logits) in enumerate(zip(*results, strict=True)):
        errors = (logits.float() - expected).std(1) / expected.float().std(1)
        if not (error := float(errors.quantile(0.5))) <= _TOLERANCE[logits.dtype]:
            raise Disagreement(
                f"its logits in pass {number} are off by {error:.2g} of their spread"
            )

    _check_picks(results[1][0][-1:].clone(), random.bytes(32))


def _check_picks(row: Tensor, key: bytes) -> None:
    """`row` must be aligned as a pass's logits are, or Triton would check other kernels."""
    values = fetch(row)[0]
    profiles = [(20_000, 0, 1000), (5000, 50, 900)]  # hot, so that the noise decides
    rules = [None, *((Coupling(key, 0, *profile), 1) for profile in profiles)]
    found = [int(fetch(pick(row, [rule]))[0, 2]) for rule in rules]
    expected = [sampling.draft_greedy(values)[0]]
    expected += [sampling.draft_coupled(values, sampling.Profile(*p), key, 1)[0] for p in profiles]
    if found != expected:
        raise Disagreement(f"it picks the tokens {found}, and the host {expected}")
