"""Cuts a pass into the batches that an engine with limits of its own can take."""

from collections.abc import Iterable, Iterator

from sdcp.engine.base import Job


def batches(jobs: Iterable[Job], most_tokens: int, most_jobs: int) -> Iterator[list[Job]]:
    """The jobs in order. Only one that is longer than a batch is cut, and its rows with it."""
    batch: list[Job] = []
    room = most_tokens
    for sequence, start, tokens, rows in jobs:
        for at in range(0, len(tokens), most_tokens):
            piece = tokens[at : at + most_tokens]
            if len(piece) > room or len(batch) == most_jobs:
                yield batch
                batch, room = [], most_tokens
            wanted = max(0, min(len(piece), at + len(piece) - (len(tokens) - rows)))
            batch.append(Job(sequence, start + at, piece, wanted))
            room -= len(piece)
    if batch:
        yield batch
