"""Puts a conversation as its template takes it, and writes out what the template would not show."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any

from sdcp.frontend.chat.derive import Format
from sdcp.frontend.chat.syntax import Calls, dumps
from sdcp.frontend.chat.template import Conventions
from sdcp.frontend.request import Json, Message

_INSTRUCTIONS = """\
You can call functions to answer the user. These are the tools that you have:
<tools>{tools}</tools>

To call them, reply with {shape} exactly this format, and with no other text:
{example}"""
_EXAMPLE = ("function_name", {"argument_name": "value"})
# Without this a small model repeats the call that it has just made.
_GO_ON = "If this is enough, now answer my question in a plain sentence."


def for_template(
    form: Format, messages: Sequence[Message | Mapping[str, Any]], tools: Sequence[Json]
) -> tuple[list[Json], Sequence[Json] | None]:
    """The turns and the tools to render. A plain mapping stays as it is."""
    ways, calls = form.conventions, form.syntax.calls
    turns = [*_turns(ways, messages, calls is not None and calls.parameters is not None)]
    if not (tools or needs_tools(messages)):
        return turns, None
    if calls is None or calls.between is None:
        turns = [*_one_call_a_turn(turns)]
    if calls is None:  # Harmony's template has room for one text before a call
        return [*map(_thinking_aloud, turns)], tools or None
    if not (ways.shows_calls and (tools or ways.shows_calls_without_tools)):
        turns = [_with_written_calls(turn, calls) for turn in turns]
        # A template that needs tools to write calls may need them for results too.
        ways = ways._replace(shows_results=ways.shows_results and not ways.shows_calls)
    elif not ways.shows_calls_after_text:
        turns = [_with_written_calls(turn, calls) if turn["content"] else turn for turn in turns]
    if not ways.shows_results:
        turns = _results_from_the_user(turns)
    if tools and not ways.shows_tools:
        return _instructed(turns, tools, calls, ways.shows_system), None
    return turns, tools or None


def needs_tools(messages: Sequence[Message | Mapping[str, Any]]) -> bool:
    """Whether there are earlier calls or results."""
    return any(isinstance(m, Message) and (m.tool_calls or m.role == "tool") for m in messages)


def _turns(
    ways: Conventions, messages: Sequence[Message | Mapping[str, Any]], by_member: bool
) -> Iterator[Json]:
    """A template that writes arguments `by_member` gets any that are no object inside one."""
    numbers, made = count(), dict[str | None, Json]()
    for message in messages:
        if not isinstance(message, Message):
            yield dict(message)
            continue
        turn = message._asdict() | {"tool_calls": None}
        if (call := made.get(message.tool_call_id)) is not None:
            turn["tool_call_id"] = call["id"]
            turn["name"] = message.name or (
                call["function"]["name"] if ways.named_results else None
            )
        listed = []
        for each in message.tool_calls:
            arguments = each.arguments if ways.text_arguments else _parsed(each.arguments)
            if by_member and not ways.text_arguments and not isinstance(arguments, dict):
                arguments = {"invalid_arguments": each.arguments}
            made[each.id] = ways.call(next(numbers), each.id, each.name, arguments)
            listed.append(made[each.id])
        yield ways.calling(turn, listed) if listed else turn


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):  # they stay as the model wrote them
        return arguments


def _one_call_a_turn(turns: Sequence[Json]) -> Iterator[Json]:
    """Makes each of a turn's calls a turn of its own, just before its result."""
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


def _thinking_aloud(turn: Json) -> Json:
    key = "reasoning_content"
    if not (turn.get("tool_calls") and turn["content"] and turn.get(key)):
        return turn
    return turn | {"content": "", key: f"{turn[key]}\n\n{turn['content']}"}


def _with_written_calls(turn: Json, syntax: Calls) -> Json:
    if not turn.get("tool_calls"):
        return turn
    functions = [call["function"] for call in turn["tool_calls"]]
    calls = [
        (f["name"], _parsed(given) if isinstance(given := f["arguments"], str) else given)
        for f in functions
    ]
    return turn | {"content": (turn["content"] or "") + syntax.write(calls), "tool_calls": None}


def _results_from_the_user(turns: Sequence[Json]) -> list[Json]:
    """Makes results a user's message. It takes in its neighbours, so that roles still alternate."""
    merged: list[Json] = []
    for earlier, turn, later in zip([{}, *turns], turns, [*turns[1:], {}], strict=False):
        content = turn["content"]
        if turn["role"] == "tool":
            go_on = "" if later.get("role") in ("tool", "user") else _GO_ON
            content = f"<tool_response>\n{content}\n</tool_response>\n{go_on}"
        elif turn["role"] != "user" or earlier.get("role") != "tool":
            merged.append(turn)
            continue
        if merged and merged[-1]["role"] == "user":
            content = merged.pop()["content"].removesuffix("\n") + "\n" + content
        merged.append({"role": "user", "content": content})
    return merged


def _instructed(
    turns: Sequence[Json], tools: Sequence[Json], syntax: Calls, has_system: bool
) -> list[Json]:
    """Describes the tools in the system message, or else at the start of the first user's."""
    text = _INSTRUCTIONS.format(
        tools=dumps(tools),
        shape="a list in"
        if syntax.head.removesuffix(syntax.object_head).endswith("[")
        else "calls in",
        example=syntax.write([_EXAMPLE]),
    )
    first, *rest = turns
    if first["role"] == "system":
        text = f"{first['content']}\n\n{text}"
    else:
        rest.insert(0, first)
    if has_system:
        return [{"role": "system", "content": text}, *rest]
    if rest and rest[0]["role"] == "user":
        text += f"\n\n{rest.pop(0)['content']}"
    return [{"role": "user", "content": text}, *rest]
