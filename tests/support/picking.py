"""Gives a toy scorer `Drafts`, so that it stands in for an engine that picks on a device."""

import numpy as np

from sdcp._native import sampling
from sdcp.engine.base import Job


class Picking:
    """A mixin for a scorer whose logits are arrays."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.drafts = []  # the steps of each job

    def score_drafting(self, jobs):
        known = [job.tokens[: len(job.tokens) - max(0, job.rows - 1)] for job in jobs]
        picks = [[] for _ in jobs]
        step = [
            Job(j.sequence, j.start, k, min(j.rows, 1)) for j, k in zip(jobs, known, strict=True)
        ]
        while step:
            rows, step = iter(self.score(step)), []
            for job, tokens, own in zip(jobs, known, picks, strict=True):
                if len(own) < job.rows:
                    position = job.start + len(tokens) + len(own)
                    own.append(_pick(next(rows), job.coupling, position))
                    if len(own) < job.rows:
                        step.append(Job(job.sequence, position, [own[-1][0]], 1))
        self.drafts += [job.rows for job in jobs]
        return np.array([pick for own in picks for pick in own], np.float32).reshape(-1, 2)


def _pick(row, coupling, position):
    if np.isnan(row).any():
        return 0, np.nan
    if coupling is None:
        return sampling.draft_greedy(row)
    key, prompt_tokens, *profile = coupling
    return sampling.draft_coupled(row, sampling.Profile(*profile), key, position - prompt_tokens)
