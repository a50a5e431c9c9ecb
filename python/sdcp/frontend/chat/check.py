"""Checks a syntax against its template: calls that the template writes must be read back equal."""

import json
from collections.abc import Sequence
from typing import Any

from sdcp.frontend.chat.kinds import kind_of
from sdcp.frontend.chat.reader import Reader, Reading
from sdcp.frontend.chat.samples import NAMES, Call, Samples
from sdcp.frontend.chat.syntax import ID, Syntax, atoms, is_tag
from sdcp.frontend.events import CallArguments, CallStart, Text

_ONE, _TWO = NAMES
_CODE = "if a < b && c[\"d\"] > 0:\n    print('é\\n', {1: 2})  # 東京 🌧\n\nend"
AWKWARD: list[list[Call]] = [
    [(_ONE, {"city": "Oslo, NO", "days": 2, "exact": True, "zip": "0150"})],
    [(_ONE, {"list": [1, "a b", {"in": [False, None]}], "ratio": -0.5}), (_TWO, {"city": "Lima"})],
    [(_TWO, {})],
    [(_ONE, {"code": _CODE})],
    [(_ONE, {"empty": "", "json": '{"a": 1}', "none": None, "number": "7", "word": "true"})],
    [(_ONE, {"a-b c": "  padded ", "map": {}, "text": f"{_TWO}(a=1) [x], }}"})],
    [(_TWO, {}), (_ONE, {"n": 10**12}), (_TWO, {"city": "Bern"})],
]


def read_back(
    samples: Samples, syntax: Syntax, calls: list[Call], in_pieces: bool = True
) -> list[Call] | str | None:
    """The calls as they are read, or what else is. None if the template does not take so many.

    With `in_pieces` the text is cut in two at every place, and into characters, and it also
    follows thinking that holds the same calls. The first reading that differs is returned.
    """
    single = syntax.calls is None or syntax.calls.between is None
    if single and len(calls) > 1:
        return None
    text = written(samples, syntax, calls)
    if len(calls) > 2 and any(
        is_tag(atom) and atom in text for atom in atoms(samples.around_answer[1])[:1]
    ):
        return None  # it ends the turn after the second
    cuts: list[Sequence[str]] = [[text]]
    if in_pieces:
        cuts += [text, *((text[:at], text[at:]) for at in range(len(text)))]
        if syntax.channels is None:
            cuts.append(f"{syntax.thinking.open}\n{text}\n{syntax.thinking.close}{text}")
    readings = (_read(syntax, calls, pieces) for pieces in cuts)
    return next((read for read in readings if read != calls), calls)


def written(samples: Samples, syntax: Syntax, calls: list[Call]) -> str:
    """The calls as the template writes them, or as its syntax has them if it writes none."""
    if not samples.conventions.shows_calls and syntax.calls is not None:
        return syntax.calls.write(calls)
    turn = samples.calling(calls)
    if syntax.channels is not None:
        return samples.after_question(turn).rpartition(f"{syntax.channels.start}assistant")[2]
    return samples.said(turn)[0].replace(ID, "a1B2c3D4e").rpartition(syntax.thinking.close)[2]


def _read(syntax: Syntax, calls: list[Call], pieces: Sequence[str]) -> list[Call] | str:
    tools: dict[str, Any] = {name: {} for name in NAMES}
    for name, arguments in calls:
        tools[name] |= {key: [kind_of(value)] for key, value in arguments.items()}
    reader = Reader(syntax, Reading(tools), "", opened=False)
    for piece in pieces:
        reader.read(piece)
    reader.finish(stopped=True)
    events = reader.events()
    if text := "".join(event.text for event in events if isinstance(event, Text)):
        return f"the text {text[:200]!r}"
    names = [event.name for event in events if isinstance(event, CallStart)]
    texts = [event.text for event in events if isinstance(event, CallArguments)]
    try:
        return [(name, json.loads(each)) for name, each in zip(names, texts, strict=True)]
    except ValueError:
        return f"the arguments {' and '.join(texts)[:200]!r}"
