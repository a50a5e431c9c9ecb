"""Builds the grammar of a turn: free thinking, and then an answer or calls that are enforced."""

from collections.abc import Mapping
from typing import NamedTuple

from sdcp.frontend.chat.lark import ANY, Lark
from sdcp.frontend.chat.syntax import Calls, Channels, Span, Syntax, dumps, is_marked

_SPACE = r"/[ \n]{1,4}/"  # no more, or a model could get lost in it
# The reader looks for a call without an opener behind brackets and separators too.
_NO_OBJECT = r"/[\s\[\],;]*[^{\s\[\],;](?s:.*)/"
_NO_LIST = r"/\s*[^\[\s](?s:.*)/"


class Demands(NamedTuple):
    """What a turn may be. The values are right sides of rules."""

    arguments: Mapping[str, str]  # by the name of each tool that may be called
    answer: str | None = None  # None leaves the text free
    required: bool = False  # a call
    parallel: bool = True
    exact: bool = False  # no white space may come before an answer, unless thinking does


def turn_grammar(lark: Lark, syntax: Syntax, demands: Demands, opened: bool, may_open: bool) -> str:
    """The whole grammar. The prompt has `opened` thinking, or else the model `may_open` it."""
    if syntax.channels is not None:
        return lark.text(_messages(lark, syntax.channels, demands, opened))
    thinking = syntax.thinking
    if not (opened or may_open):
        if not demands.arguments and not syntax.answer.open:
            return f"start: {demands.answer}"
        return lark.text(_rest(lark, syntax, demands, None))
    space = lark.terminal(_SPACE)
    rest = lark.rule(_rest(lark, syntax, demands, syntax.answer_after_thinking))
    if opened:
        return lark.text(f"{_thought(lark, '', thinking.close)} {space}? {rest}")
    if is_marked(thinking.open):
        thought = f"{lark.fixed(thinking.open)} {_thought(lark, '', thinking.close)}"
    else:
        # The lexeme of free text would run past a space that is not part of this one.
        lead = "" if demands.required or demands.answer else f"{_SPACE}? "
        thought = _thought(lark, lead + dumps(thinking.open), thinking.close)
    direct = lark.rule(_rest(lark, syntax, demands, Span()))
    if demands.exact:
        return lark.text(f"{space}? {thought} {space}? {rest} | {direct}")
    return lark.text(f"{space}? ({thought} {space}? {rest} | {direct})")


def _thought(lark: Lark, start: str, close: str) -> str:
    """Thinking that begins with the lexeme `start`. It may hold the special tokens of calls."""
    whole = lark.ended(f"{start} {ANY}", close)
    if not (mark := lark.marks(but=close)):
        return whole
    first, later = lark.terminal(f"{start} {ANY}"), lark.terminal(ANY)
    return lark.rule(f"{whole} | {first} {mark} ({later} {mark})* {lark.ended(ANY, close)}")


def _rest(lark: Lark, syntax: Syntax, demands: Demands, wrapper: Span | None) -> str:
    """What follows thinking. `wrapper` is None if the model does not think."""
    span = wrapper if wrapper and wrapper.close else syntax.answer
    before, after = (f"({lark.fixed(text)})?" if text else "" for text in (span.open, span.close))
    calls = syntax.calls if demands.arguments else None
    if calls is None:
        return f"{before} {lark.rule(demands.answer or ANY)} {after}"
    head = calls.head.lstrip()
    space = f"{lark.terminal(_SPACE)}?" if head != calls.head and wrapper is None else ""
    if demands.required:
        return f"{space} {_calls(lark, calls, demands, head)}"
    if demands.answer is not None:
        answer = f"{before} {lark.rule(demands.answer)} {after}"
        return f"{answer} | {space} {_calls(lark, calls, demands, head)}"

    ways, text, start = [], ANY, before
    if calls.bare:
        ways.append(_calls(lark, calls, demands, head))
        if span.open:
            start = lark.fixed(span.open)
        else:
            text = _NO_OBJECT if calls.object_head else _NO_LIST
    elif not is_marked(span.open):
        start = ""  # it is text like any other
    if wrapper is not None and not is_marked(syntax.thinking.open):
        text = f"({text}) & ~(/\\s*/ {dumps(syntax.thinking.open)} {ANY})"
    ways.append(f"{start} {lark.terminal(text)} {after if is_marked(span.close) else ''}")
    for opener, rest in calls.openers.items():
        ways.append(f"{start} {lark.ended(text, opener)} {_calls(lark, calls, demands, rest)}")
    return " | ".join(ways)


def _calls(lark: Lark, calls: Calls, demands: Demands, head: str) -> str:
    """A turn's calls, from where `head` is still to be written."""
    # The quote before a name belongs to its lexeme.
    quote = '"' if calls.object_head else ""
    ways = []
    for name, arguments in demands.arguments.items():
        named = " | ".join(lark.fixed(quote + name + middle) for middle in calls.middles)
        ways.append(lark.rule(f"({named}) {lark.rule(arguments)}"))
    call = lark.rule(" | ".join(ways))
    more = ""
    if demands.parallel and calls.between is not None:
        more = f"({lark.fixed(calls.between.removesuffix(quote))} {call})*"
    return f"{lark.fixed(head.removesuffix(quote))} {call} {more} {lark.fixed(calls.tail)}"


def _messages(lark: Lark, channels: Channels, demands: Demands, opened: bool) -> str:
    """Harmony's messages: any that think or comment, and then an answer or one call."""
    fixed, channel, message = lark.fixed, channels.channel, channels.message
    note = f"{lark.ended(ANY, channels.end)} {fixed(channels.start + 'assistant')}"
    kinds = ["analysis", "commentary"] if demands.arguments and not demands.answer else ["analysis"]
    headers = " | ".join(fixed(channel + kind + message) for kind in kinds)
    space, constrain = fixed(" "), fixed(channels.constrain)
    json = f"(({space} | {space}? {constrain}) {fixed('json')})? {fixed(message)}"
    ways = []
    for name, arguments in demands.arguments.items():
        to, commentary = fixed(f" to=functions.{name}"), fixed(channel + "commentary")
        ways.append(f"({to} {commentary} | {commentary} {to}) {json} {lark.rule(arguments)}")
    if not demands.required:
        spelt = [dumps(text) for text in (channels.end, channels.start) if not is_marked(text)]
        text = f"{ANY} & ~({ANY} ({' | '.join(spelt)}) {ANY})" if spelt else ANY
        answer = lark.rule(demands.answer or lark.terminal(text))
        ways.append(f"{fixed(channel + 'final')} {json} {answer}")
    return f"{note if opened else ''} (({headers}) {note})* {lark.rule(' | '.join(ways))}"
