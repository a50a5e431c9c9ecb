"""Divides a GPU among the engines that start together, so that each holds as many positions.

It goes by their files, so no engine takes memory that another's weights will need, whichever loads
first and in whichever process.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sdcp.engine.base import EngineOptions
from sdcp.engine.spec import Neighbours
from sdcp.models import Checkpoint

# Of a GPU, for a drafter that is started by itself: a verifier may be about to join it.
LONE_DRAFTER = Neighbours(own_share=0.2)
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_WEIGHT_BYTES_A_VALUE = 250_000  # for each number of a position's KV, in a model of usual shape


class Footprint(NamedTuple):
    """What an engine takes of each of its GPUs, if it gets any."""

    devices: set[int]
    fixed_bytes: int  # weights, and KV whose size is set
    position_bytes: int  # of KV whose size is not


def footprint(checkpoint: Checkpoint, options: EngineOptions) -> Footprint:
    ranks, first = options.tensor_parallel, int(options.device.partition(":")[2] or 0)
    devices = set() if options.device == "cpu" else set(range(first, first + ranks))
    weights, position = checkpoint.weight_bytes, 0
    if not checkpoint.is_gguf:
        stored = 2 if checkpoint.is_quantised else _BYTES[checkpoint.dtype]
        size = _BYTES.get(options.dtype, stored)
        position = size * (checkpoint.position_values or 1 + weights // _WEIGHT_BYTES_A_VALUE)
        weights = weights * size // stored
    fixed = weights + options.kv_tokens * position
    return Footprint(devices, fixed // ranks, 0 if options.kv_tokens else position // ranks)


def neighbours(engines: Sequence[Footprint], in_process: bool) -> list[Neighbours]:
    """For each engine, what the others on its GPUs take."""
    found = []
    for index, own in enumerate(engines):
        others = [e for at, e in enumerate(engines) if at != index and e.devices & own.devices]
        positions = own.position_bytes + sum(other.position_bytes for other in others)
        share = own.position_bytes / positions if own.position_bytes else 1.0
        fixed = sum(other.fixed_bytes for other in others)
        found.append(Neighbours(fixed, share, in_process, len(others)))
    return found
