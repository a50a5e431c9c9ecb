"""The measurements of `costs` for a target whose engine schedules itself, as vLLM does."""

import itertools
import statistics
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from sdcp.cluster.costs import RUNS, TOGETHER, Shape, first_choices, random_texts
from sdcp.engine.base import Logits
from sdcp.engine.stepping import Stepper
from sdcp.errors import SdcpError

_NUMBERS = itertools.count()
_NO_ROOM = "the engine cannot hold the sequences that are measured"


def pass_seconds(engine: Stepper, shapes: Collection[Shape], context: int) -> dict[int, float]:
    """As `costs.pass_seconds`, for the shapes that the engine takes. Each round adds a token."""
    shapes = [(count, rows) for count, rows in shapes if rows <= engine.max_draft + 1]
    count, most_rows = max(s for s, _ in shapes), max(rows for _, rows in shapes)
    if context + most_rows + (1 + RUNS) * len(shapes) > engine.context:
        raise SdcpError(f"{context} tokens leave too little of a context of {engine.context}")
    draft, *texts = random_texts(engine.vocab, count + 1, max(context, most_rows))
    numbers = _opened(engine, [text[:context] for text in texts])
    samples: dict[int, list[float]] = {}
    for _ in range(1 + RUNS):
        for sequences, rows in shapes:
            began = time.perf_counter()
            _round(engine, dict.fromkeys(numbers[:sequences], draft[: rows - 1]))
            samples.setdefault(sequences * rows, []).append(time.perf_counter() - began)
    for number in numbers:
        engine.release(number)
    return {rows: statistics.median(seconds[1:]) for rows, seconds in samples.items()}


def greedy_answers(
    engine: Stepper, prompts: Sequence[list[int]], tokens: int, stops: Collection[int] = ()
) -> Iterator[list[int]]:
    """As `costs.greedy_answers`."""
    room = min(TOGETHER, engine.max_sequences)
    for first in range(0, len(prompts), room):
        answers: dict[int, list[int]] = {n: [] for n in _opened(engine, prompts[first:][:room])}
        going = list(answers)
        for _ in range(tokens):
            for number, token in _round(engine, {number: [] for number in going}).items():
                answers[number].append(token)
            going = [number for number in going if answers[number][-1] not in stops]
        for number, answer in answers.items():
            engine.release(number)
            yield answer


def _opened(engine: Stepper, texts: Sequence[list[int]]) -> list[int]:
    """Opens and prefills a sequence for each text, and returns their numbers."""
    if len(texts) > engine.max_sequences:
        raise SdcpError(_NO_ROOM)
    opened = {next(_NUMBERS): text for text in texts}
    for prefills in (True, False):  # one without a prefill is opened just before its round
        waiting = {number for number, text in opened.items() if (len(text) > 1) == prefills}
        for number in waiting:
            engine.open(number, list(opened[number]), None, None)
        while prefills and waiting:
            done = engine.step({}, lambda _number, _logits: [])
            if done.dropped or not done.tokens:
                raise SdcpError(_NO_ROOM)
            waiting -= done.prefilled.keys()
    return list(opened)


def _round(engine: Stepper, drafts: Mapping[int, list[int]]) -> dict[int, int]:
    """Scores a round of each sequence, which emits only the target's first choice."""
    chosen: dict[int, int] = {}

    def decide(number: int, logits: Logits) -> list[int]:
        chosen[number] = first_choices(logits)[0]
        return [chosen[number]]

    while due := {number: draft for number, draft in drafts.items() if number not in chosen}:
        done = engine.step(due, decide)
        if done.dropped or not done.tokens:
            raise SdcpError(_NO_ROOM)
    return chosen
