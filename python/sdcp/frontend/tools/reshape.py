"""Other ways to say the same, for chat templates that cannot take what clients send."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

Json = dict[str, Any]


def one_call_a_turn(turns: Sequence[Json]) -> Iterator[Json]:
    """Each of a turn's calls becomes a turn of its own, just before its result."""
    unanswered: dict[str, list[Json]] = {}
    for turn in turns:
        if turn["role"] == "tool":
            yield from unanswered.pop(turn["tool_call_id"], ())
        else:
            yield from chain(*unanswered.values())
            unanswered = {}
        calls = turn["tool_calls"] or ()
        if len(calls) < 2:
            yield turn
            continue
        for call in calls:
            rest = {"role": "assistant", "content": ""} if unanswered else turn
            unanswered.setdefault(call["id"], []).append(rest | {"tool_calls": [call]})
    yield from chain(*unanswered.values())


def without_type_lists(value: Any) -> Any:
    """Has `anyOf` in place of each schema's list of types."""
    if isinstance(value, list):
        return [without_type_lists(item) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: without_type_lists(item) for key, item in value.items()}
    if isinstance(copy.get("type"), list) and "anyOf" not in copy:
        copy["anyOf"] = [{"type": kind} for kind in copy.pop("type")]
    return copy
