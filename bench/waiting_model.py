"""Engines that stand in for GPUs: they sleep through each pass, and replay real models' choices.

`record` runs the real target and draft model once. At each position of the target's greedy answer
it keeps the draft model's likeliest tokens, so drafts are right exactly where the real ones are.
After a wrong token the rows are still those of the right text, which no accepted token depends on.
"""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdcp.engine.base import EngineOptions, Job

VARIABLE = "BENCH_RECORDING"  # names the file that `record` wrote
PASS_S, DRAFT_STEP_S = 0.008, 0.0013
_TOP = 32
_SPARE_TOKENS = 26  # the longest proposal, past the end of an answer


def record(target: str, draft: str, prompts: Sequence[list[int]], tokens: int, path: Path) -> None:
    from sdcp.engine.load import load  # here, so that any release can import the engines below
    from sdcp.models import locate

    scorer = load(locate(target), EngineOptions())
    texts = [list(prompt) for prompt in prompts]
    starts = [0] * len(texts)
    for _ in range(tokens + _SPARE_TOKENS):
        jobs = [Job(n, starts[n], text[starts[n] :], 1) for n, text in enumerate(texts)]
        starts = [len(text) for text in texts]
        for text, row in zip(texts, np.asarray(scorer.score(jobs)), strict=True):
            text.append(int(row.argmax()))
    vocab, scorer = scorer.vocab, load(locate(draft), EngineOptions(dtype="int8"))
    answers = []
    for prompt, text in zip(prompts, texts, strict=True):
        rows = np.asarray(scorer.score([Job(0, 0, text[:-1], len(text) - len(prompt))]))
        ids = np.argsort(-rows)[:, :_TOP]
        top = np.take_along_axis(rows, ids, 1)
        np.put_along_axis(rows, ids, -np.inf, 1)
        rest = np.logaddexp.reduce(rows, 1) - np.log(rows.shape[1] - _TOP)  # as heavy, but level
        drafts = list(zip(ids.tolist(), top.tolist(), rest.tolist(), strict=True))
        answers.append({"prompt": prompt, "answer": text[len(prompt) :], "drafts": drafts})
    path.write_text(json.dumps({"vocab": vocab, "answers": answers}))


class _Replay:
    context, block_tokens, blocks = 8192, 16, 1 << 16
    wait_s: float

    def __init__(self, _folder: Path, _options: EngineOptions) -> None:
        recording = json.loads(Path(os.environ[VARIABLE]).read_text())
        self.vocab, self._answers = recording["vocab"], recording["answers"]
        self._texts: dict[int, list[int]] = {}

    def score(self, jobs: Sequence[Job]) -> NDArray[np.float32]:
        done_at = time.perf_counter() + self.wait_s
        logits = np.zeros((sum(job.rows for job in jobs), self.vocab), np.float32)
        rows = iter(logits)
        for job in jobs:
            text = self._texts.setdefault(job.sequence, [])
            text[job.start :] = job.tokens
            known = (a for a in self._answers if text[: len(a["prompt"])] == a["prompt"])
            answer = next(known, None)
            for length, row in zip(
                range(len(text) - job.rows + 1, len(text) + 1), rows, strict=False
            ):
                if answer and length - len(answer["prompt"]) < len(answer["answer"]):
                    self._fill(row, answer, length - len(answer["prompt"]))
        time.sleep(max(0.0, done_at - time.perf_counter()))
        return logits

    def _fill(self, row: NDArray[np.float32], answer: dict[str, Any], position: int) -> None:
        raise NotImplementedError

    def release(self, sequence: int) -> None:
        self._texts.pop(sequence, None)


class Target(_Replay):
    wait_s = PASS_S

    def _fill(self, row: NDArray[np.float32], answer: dict[str, Any], position: int) -> None:
        row[answer["answer"][position]] = 30


class Draft(_Replay):
    wait_s = DRAFT_STEP_S

    def _fill(self, row: NDArray[np.float32], answer: dict[str, Any], position: int) -> None:
        ids, top, rest = answer["drafts"][position]
        row[:] = rest
        row[ids] = top


class FreeDraft(Draft):
    wait_s = 0.0
