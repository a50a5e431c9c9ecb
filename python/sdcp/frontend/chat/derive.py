"""Finds a template's syntax and conventions by rendering samples, since a model's name says little.

A syntax for calls counts only if awkward calls that the template writes are read back equal.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from sdcp.errors import SdcpError
from sdcp.frontend.chat import known
from sdcp.frontend.chat.check import AWKWARD, read_back
from sdcp.frontend.chat.samples import (
    KEYS,
    NAMES,
    QUESTION,
    TEXT,
    THOUGHT,
    TOOLS,
    Call,
    Samples,
    shared_end,
    shared_start,
)
from sdcp.frontend.chat.syntax import (
    ID,
    INDEX,
    Calls,
    Parameters,
    Span,
    Syntax,
    atoms,
    dumps,
    is_tag,
    texts_of,
)
from sdcp.frontend.chat.template import Conventions, Template

_VALUES = ("SampleValue", "OtherValue")
_NUMBER = 4711
_JINJA_CODE = re.compile(r"\{[{%].*?[}%]\}", re.DOTALL)
_JINJA_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)


class Format(NamedTuple):
    """All that is known of a template."""

    syntax: Syntax
    conventions: Conventions
    turn_ends: tuple[str, ...]  # the tags at which the model has finished
    refusal: str | None = None  # why tools cannot be used with it


def derive(template: Template) -> Format:
    """A template's format. Without a sign of thinking, a leading `<think>` is still read as it."""
    base = Conventions(functions=bool(re.search(r"[+~{] *functions\b", template.source)))
    ways = product((base, base._replace(needs_system=True)), (None, TOOLS))
    tries = [Samples(template, *way) for way in ways]
    plain = next((t for t in tries if t.shows(QUESTION["content"], [QUESTION])), tries[0])
    base = plain.conventions
    syntax = _thinking(plain)
    base = base._replace(
        shows_system=plain.shows(TEXT, [{"role": "system", "content": TEXT}, QUESTION])
    )
    ends = syntax.channels.finals if syntax.channels else _turn_ends(plain)
    try:
        return _with_calls(template, Format(syntax, base, ends))
    except SdcpError as error:
        return Format(syntax, base, ends, str(error))


def _thinking(samples: Samples) -> Syntax:
    """The syntax without calls."""
    template, harmony = samples.template, known.HARMONY
    if all(marker in template.source for marker in (harmony.channel, harmony.message)):
        return Syntax(known.HARMONY_THINKING, True, channels=harmony)
    spans = [span for span in known.THINKING if _mentions(template.source, span)]
    before, after = _around_thought(samples)
    opening = re.search(r"(<[^<>]+>\w+)?<[^<>]+>\Z", before.rstrip())
    tag = atoms(opening[0])[-1] if opening else ""
    if tag and after.lstrip().startswith(close := tag.replace("<", "</")):
        spans.insert(0, Span(tag, close))
    elif opening and after.strip() and re.search("think|thought|reason", opening[0].lower()):
        spans.append(Span(opening[0], after.strip()))
    spans += [span for span in (known.THINK, *known.THINKING) if span.close in template.tokens]
    answer = next((span for span in known.ANSWERS if span.close in template.source), Span())
    return Syntax([*spans, known.THINK][0], bool(spans), answer_after_thinking=answer)


def _around_thought(samples: Samples) -> tuple[str, str]:
    """The text before an answer's thinking, and between the two. Empty if that is not shown."""
    with suppress(SdcpError):
        turn = {"role": "assistant", "content": TEXT, "reasoning_content": THOUGHT}
        before, found, after = samples.after_question(turn).partition(THOUGHT)
        if found and TEXT in after:
            return before, after.partition(TEXT)[0]
    return "", ""


def _mentions(source: str, span: Span) -> bool:
    return span.open in source or span.close in source or span.close.rstrip(":") in source


def _turn_ends(samples: Samples) -> tuple[str, ...]:
    """The first token after an answer that does not also stand between thinking and answer."""
    later = [QUESTION, {"role": "assistant", "content": TEXT}, {"role": "user", "content": THOUGHT}]
    try:
        # Some templates write it only if a question follows.
        after = samples.around_answer[1].strip()
        after = after or samples.render(later).partition(TEXT)[2].partition(THOUGHT)[0]
    except SdcpError:
        return ()
    inside = _around_thought(samples)[1]
    tokens = samples.template.tokens or [*filter(is_tag, atoms(after))]
    ends = [token for token in tokens if token in after and token not in inside]
    return (min(ends, key=lambda token: (after.index(token), -len(token))),) if ends else ()


def _with_calls(template: Template, found: Format) -> Format:
    """Adds the syntax of calls. Raises SdcpError if the template has one that cannot be read."""
    base, syntax = found.conventions, found.syntax
    try:
        prompt = Samples(template, base).render([QUESTION])
    except SdcpError as error:
        raise SdcpError(f"given a sample tool, {error}") from None
    base = base._replace(shows_tools=NAMES[0] in prompt)
    causes = []
    for samples in _writing_calls(template, base):
        try:
            whole, ends = (syntax, found.turn_ends) if syntax.channels else _calls(samples, found)
            for calls in AWKWARD[:4]:
                if (read := read_back(samples, whole, calls, False)) not in (calls, None):
                    raise SdcpError(f"a call that it writes would be read as {read}")
        except SdcpError as error:
            causes.append(str(error))
            continue
        return Format(whole, _showing(samples), ends)
    if causes:
        raise SdcpError(f"its calls are in a syntax that cannot be read: {causes[0]}")
    listed = next((each for sign, each in known.CALLS.items() if sign in prompt), None)
    if listed is None and (syntax.channels or base.shows_tools or _uses_tools(template.source)):
        raise SdcpError(
            "it has a way of its own with tools, but does not show how a call is written"
        )
    samples = Samples(template, base._replace(shows_calls=False))
    conventions = _showing(samples)
    if not base.shows_tools:  # then the role of a result is as new to the model as the call
        conventions = conventions._replace(shows_results=False)
    return Format(replace(syntax, calls=listed or known.DEFAULT), conventions, found.turn_ends)


def _uses_tools(source: str) -> bool:
    """Whether a template has markers for calls, or code that reads tools. Prose does not count."""
    code = " ".join(_JINJA_CODE.findall(source))
    names = _JINJA_STRING.sub(lambda text: "" if " " in text[0] else text[0], code)
    return bool(re.search(r"(tool|function)_calls?\b", source) or re.search(r"tools\b", names))


def _writing_calls(template: Template, base: Conventions) -> Iterator[Samples]:
    """Samples under each of the conventions with which the template writes a call."""
    ways: Any = product((False, True), (False, True), ("given", "short", "named"))
    for null, text, ids in ways:
        samples = Samples(template, base._replace(ids=ids, text_arguments=text, null_content=null))
        with suppress(SdcpError):
            turn = samples.calling([(NAMES[0], {KEYS[0]: _VALUES[0]})])
            without = "".join(samples.around_answer)
            if samples.after_question(turn).count(NAMES[0]) > without.count(NAMES[0]):
                yield samples


def _showing(samples: Samples) -> Conventions:
    """Adds what the template shows of earlier calls and their results."""
    template, conventions = samples.template, samples.conventions
    turn = samples.calling([(NAMES[0], {KEYS[0]: _VALUES[0]})])
    result = {"role": "tool", "content": TEXT, "tool_call_id": turn["tool_calls"][0]["id"]}
    if not conventions.shows_calls:
        turn = {"role": "assistant", "content": _VALUES[0]}
    turns = [QUESTION, turn, result | {"name": NAMES[0]}]
    shows_results = samples.shows(TEXT, turns)
    named = shows_results and not samples.shows(TEXT, [QUESTION, turn, result])
    without_tools = Samples(template, conventions, None).shows(
        _VALUES[0], turns[: 2 + shows_results]
    )
    after_text = samples.shows(_VALUES[0], [QUESTION, turn | {"content": TEXT}, *turns[2:]])
    return conventions._replace(
        shows_calls_after_text=after_text or not shows_results,
        named_results=named,
        shows_results=shows_results,
        shows_calls_without_tools=without_tools,
    )


def _calls(samples: Samples, found: Format) -> tuple[Syntax, tuple[str, ...]]:
    """The syntax with its calls and what stands around an answer, and the ends of a turn."""
    thinking = found.syntax.thinking

    def said(*calls: Call) -> str:
        text = samples.said(samples.calling(calls))[0].rpartition(thinking.close)[2]
        return re.sub(r"(?<=[\":_])\d(?!\w)", INDEX, text)

    first: Call = (NAMES[0], {KEYS[0]: _VALUES[0]})
    try:
        text = said(first, (NAMES[1], first[1]))
    except SdcpError:  # it takes one call a turn
        text = said(first)
    calls = _json_calls(text, first[1]) or _other_calls(said, NAMES[1] in text)
    if calls.bare and not calls.object_head and not calls.head.strip() and not calls.between:
        raise SdcpError("nothing tells a call from text")

    before, after = samples.around_answer
    turn = samples.calling([first])
    opening = before.removeprefix(shared_start(before, samples.after_question(turn)))
    ending = [*filter(is_tag, atoms(samples.said(turn)[1]))][:1]
    answer = Span(opening.rpartition(thinking.close)[2].lstrip())
    if answer.open and ending and ending[0] in after:
        answer = replace(answer, close=after.partition(ending[0])[0].strip())
    fixed = "\0".join(texts_of((thinking, calls, answer)))
    ends = (end for end in dict.fromkeys([*found.turn_ends, *ending]) if end not in fixed)
    return replace(found.syntax, calls=calls, answer=answer), (*ends,)


def _json_calls(text: str, arguments: dict[str, str]) -> Calls | None:
    [(key, value)] = arguments.items()
    written = rf'\{{\s*"{key}"\s*:\s*"{value}"\s*\}}'
    if not re.search(written, text):
        return None
    pattern = rf"(.*){NAMES[0]}(.*?){written}(?:(.*){NAMES[1]}.*?{written})?(.*)"
    head, middle, between, tail = _groups(pattern, text)
    _check_fixed(head, middle, between or "", tail)
    return Calls(head, middle, between, tail.rstrip())


def _other_calls(said: Callable[..., str], several: bool) -> Calls:
    """The syntax of calls whose arguments are written one by one."""
    (name, other_name), (key, other_key), (value, other_value) = NAMES, KEYS, _VALUES

    def parts(calls: Sequence[Call], *marks: object) -> Sequence[str]:
        return _groups("(.*?)".join(["", *map(str, marks), ""]), said(*calls))

    head, to_key, to_string, after_string = parts([(name, {key: value})], name, key, value)
    _, _, to_other, after_other = parts([(name, {key: _NUMBER})], name, key, _NUMBER)
    both = {key: value, other_key: other_value}
    is_sorted = (text := said((name, both))).find(other_key) < text.find(key)
    marks = (other_value, key) if is_sorted else (value, other_key)
    _, to_next_key, _ = parts([(name, both)], *marks)

    key_open = shared_end(to_key, to_next_key)
    value_end = to_next_key.removesuffix(key_open)
    string_close = shared_start(value_end, after_string)
    ending = after_string.removeprefix(string_close)
    if not after_other.endswith(ending) or not string_close.strip():
        raise SdcpError("the end of a value is not marked")
    between, close = None, ""
    if several:
        _, onward, _ = parts([(name, {key: value}), (other_name, {key: value})], value, other_name)
        between = onward.removeprefix(string_close)
    # The arguments end with the first tag or bracket after the last value.
    for atom in atoms(ending if between is None else shared_start(ending, between)):
        close += atom
        if not atom.isspace():
            break
    parameters = Parameters(
        to_key.removesuffix(key_open),
        key_open,
        Span(to_string, string_close),
        Span(to_other, after_other.removesuffix(ending)),
        value_end.removeprefix(string_close),
        close,
        is_sorted,
    )
    _check_fixed(head, between or "", ending, to_key, to_string)
    rest = None if between is None else between.removeprefix(close)
    return Calls(head, "", rest, ending.removeprefix(close).rstrip(), parameters)


def _groups(pattern: str, text: str) -> Sequence[Any]:
    if found := re.fullmatch(pattern, text, re.DOTALL):
        return found.groups()
    shown = text.replace(ID, "ID").replace(INDEX, "0")
    raise SdcpError(f"it writes a sample as {dumps(shown[:200])}")


def _check_fixed(*texts: str) -> None:
    if any(sample in text for text in texts for sample in (*NAMES, *KEYS, *_VALUES)):
        raise SdcpError("it writes a part of a call twice")
