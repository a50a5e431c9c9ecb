"""Measures what a capacity forecast starts from: passes, acceptance, and a round's overhead."""

import asyncio
import statistics
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sdcp.engine.base import EngineOptions, Job, Limited, Logits, Scorer
from sdcp.errors import SdcpError
from sdcp.models import Checkpoint, Tokenizer
from sdcp.router.request import Request, Speculation, Target
from sdcp.router.service import Router
from sdcp.verifier.service import Verifier

Shape = tuple[int, int]  # of a pass: its sequences, and the rows of each

TOGETHER = 8  # prompts that are continued at once
RUNS = 5
_CHUNK_TOKENS = 256
_OVERHEAD_TOKENS = 600


def pass_seconds(scorer: Scorer, shapes: Collection[Shape], context: int) -> dict[int, float]:
    """The median time of a pass of each shape after `context` tokens, by its rows in all."""
    count, most_rows = max(s for s, _ in shapes), max(rows for _, rows in shapes)
    if context + most_rows > scorer.context:
        raise SdcpError(
            f"{context} tokens and {most_rows} rows do not fit in a context of {scorer.context}"
        )
    if count > _room(scorer, context + most_rows):
        raise SdcpError(f"the engine cannot hold {count} streams of {context + most_rows} tokens")
    texts = random_texts(scorer.vocab, count, context + most_rows)
    for sequence, text in enumerate(texts):
        _prefill(scorer, sequence, text[:context])
    samples: dict[int, list[float]] = {}
    for _ in range(1 + RUNS):  # the shapes take turns, so that a busy moment slows them alike
        for sequences, rows in shapes:
            jobs = [
                Job(sequence, context, text[context : context + rows], rows, context)
                for sequence, text in enumerate(texts[:sequences])
            ]
            began = time.perf_counter()
            first_choices(scorer.score(jobs))
            samples.setdefault(sequences * rows, []).append(time.perf_counter() - began)
    for sequence in range(count):
        scorer.release(sequence)
    return {rows: statistics.median(seconds[1:]) for rows, seconds in samples.items()}


def greedy_answers(
    target: Scorer, prompts: Sequence[list[int]], tokens: int, stops: Collection[int] = ()
) -> Iterator[list[int]]:
    """Each prompt's continuation, of `tokens` tokens or up to one of `stops`."""
    longest = max(map(len, prompts)) + tokens
    if not (room := min(TOGETHER, _room(target, longest))):
        raise SdcpError(f"the engine cannot hold a prompt and its answer, {longest} tokens")
    for first in range(0, len(prompts), room):
        group = prompts[first : first + room]
        texts = [list(prompt) for prompt in group]
        for sequence, text in enumerate(texts):
            _prefill(target, sequence, text[:-1])
        going = dict(enumerate(texts))
        for _ in range(tokens):
            jobs = [Job(s, len(t) - 1, t[-1:], 1, len(t) - 1) for s, t in going.items()]
            for text, token in zip(going.values(), first_choices(target.score(jobs)), strict=True):
                text.append(token)
            if not (going := {s: text for s, text in going.items() if text[-1] not in stops}):
                break
        for sequence, prompt in enumerate(group):
            target.release(sequence)
            yield texts[sequence][len(prompt) :]


def agreement(draft: Scorer, prompts: Sequence[list[int]], answers: Sequence[list[int]]) -> float:
    """How often the draft model's first choice is the next token of the target's answers."""
    agreed = 0
    for prompt, answer in zip(prompts, answers, strict=True):
        text = [token if token < draft.vocab else 0 for token in prompt + answer[:-1]]
        if len(text) > draft.context or not _room(draft, len(text)):
            raise SdcpError(
                f"the draft model cannot hold a prompt and answer of {len(text)} tokens"
            )
        start = len(prompt) - 1
        _prefill(draft, 0, text[:start])
        for at, wanted in enumerate(answer, start):  # a step at a time, as it drafts
            agreed += first_choices(draft.score([Job(0, at, [text[at]], 1, at)])) == [wanted]
        draft.release(0)
    return agreed / sum(map(len, answers))


async def round_seconds(router: Router, verifier: Verifier, target: Target, streams: int) -> float:
    """The median time of a round of one draft token. With `Instant` models, it is all overhead."""

    async def stream(number: int) -> None:
        prompt = [*map(int, f"{number:04}")]
        request = Request(target, prompt, _OVERHEAD_TOKENS, speculation=Speculation(m_max=1))
        async for _ in await router.generate(request):
            pass

    def rounds() -> float:
        return verifier.metrics.get_sample_value("sdcp_spec_decode_num_drafts_total") or 0

    samples = []
    for _ in range(3):
        before, began = rounds(), time.perf_counter()
        await asyncio.gather(*map(stream, range(streams)))
        if rounds() == before:
            raise SdcpError("no round was drafted, so the overhead cannot be measured")
        samples.append((time.perf_counter() - began) * streams / (rounds() - before))
    return statistics.median(samples)


class Instant:
    """An engine that loads no weights and takes no time. Its first choice is always token 0."""

    context = blocks = 1 << 20
    block_tokens = 16

    def __init__(self, folder: Path, _options: EngineOptions) -> None:
        self.vocab = Checkpoint(folder).vocab or Tokenizer.load(folder).size

    def score(self, jobs: Sequence[Job]) -> NDArray[np.float32]:
        logits = np.zeros((sum(job.rows for job in jobs), self.vocab), np.float32)
        logits[:, 0] = 30
        return logits

    def release(self, sequence: int) -> None:
        """It holds no KV."""


def random_texts(vocab: int, count: int, length: int) -> list[list[int]]:
    return list(np.random.default_rng(0).integers(vocab, size=(count, length)).tolist())


def _room(scorer: Scorer, tokens: int) -> int:
    """How many sequences of that length it holds."""
    room = scorer.blocks // -(-tokens // scorer.block_tokens)
    return min(room, scorer.max_sequences) if isinstance(scorer, Limited) else room


def _prefill(scorer: Scorer, sequence: int, tokens: list[int]) -> None:
    for start in range(0, len(tokens), _CHUNK_TOKENS):
        chunk = tokens[start : start + _CHUNK_TOKENS]
        scorer.score([Job(sequence, start, chunk, 0, start + len(chunk))])


def first_choices(logits: Logits) -> list[int]:
    """Each row's first choice. It waits for a device to finish the pass."""
    best = logits.argmax(axis=1) if isinstance(logits, np.ndarray) else logits.best()[0]
    return [int(token) for token in best]
