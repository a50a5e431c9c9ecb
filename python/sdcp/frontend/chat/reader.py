"""Splits a model's output into thinking, text and tool calls as it streams. No I/O."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

import regex

from sdcp.frontend.chat.arguments import ParameterReader, read_json
from sdcp.frontend.chat.kinds import Types
from sdcp.frontend.chat.prefill import Begun
from sdcp.frontend.chat.scanner import CUT, END, STOP, Scanner, Waits, exact, loose
from sdcp.frontend.chat.syntax import (
    ID,
    INDEX,
    MARKS,
    Calls,
    Channels,
    Span,
    Syntax,
    atoms,
    dumps,
    is_marked,
    is_tag,
    unmarked,
)
from sdcp.frontend.events import CallArguments, CallStart, Event, Reasoning, Text

_NAME = r"(?P<name>[\w.:/-]{1,160}?)"
_NEVER = "(?!)"
_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters")
_FIRST_KEY = "|".join((*_NAME_KEYS, *_ARGUMENT_KEYS, "type", "id", "tool_call_id"))
_RECIPIENT = regex.compile(rf"to=(?:functions\.)?([^\s<{MARKS}]+)")


class Reading(NamedTuple):
    """How one request's output is read."""

    tools: Mapping[str, Types]  # those that may be called; the types only if the syntax needs them
    parallel: bool = True
    inline: bool = False  # thinking is passed on as text, with its markers
    begun: Begun = None  # the output continues this part, so its first white space is kept


def _fillers(calls: Calls) -> tuple[str, str]:
    """Patterns for the atoms around calls. A single character may begin a longer one."""
    around = calls.head + (calls.between or "") + calls.tail + "[],;" * bool(calls.object_head)
    fixed = {atom for atom in atoms(around) if not atom.isspace()} - {ID, INDEX}
    if calls.object_head:
        fixed -= {*atoms(calls.object_head)} - {","}
    long = [exact(atom) + r"\b" * atom.isalnum() for atom in sorted(fixed) if len(atom) > 1]
    short = [exact(atom) for atom in sorted(fixed) if len(atom) == 1]
    return "|".join(long) or _NEVER, "|".join(short) or _NEVER


class _Events:
    """Collects events. White space is held back, as that around thinking or a call is dropped."""

    def __init__(self, session: str, place: Callable[[], int]) -> None:
        self.places: list[int] | None = None  # if kept, one for each character of text
        self._place = place  # of the first character that is still unread
        self._space_places: list[int] = []
        self.ready: list[Event] = []
        self.calls = 0
        self.has_text = False  # since the start, or the last call
        self.thought_chars = 0
        self.muted = False  # after a call too many
        self._session = session
        self._space = ""

    def text(self, text: str, hold: bool) -> None:
        new = unmarked(text)
        text = self._space + new
        shown = text.rstrip() if hold else text
        if self.places is not None:
            end = self._place()
            places = [*self._space_places[: len(self._space)], *range(end - len(new), end)]
            self.places += [] if self.muted else places[: len(shown)]
            self._space_places = places[len(shown) :]
        self._space = text[len(shown) :]
        self.has_text |= bool(shown.strip())
        if shown:
            self._add(Text(shown))

    def reasoning(self, text: str) -> None:
        text = self._space + unmarked(text)
        shown = text.rstrip()
        self._space = text[len(shown) :]
        self._space_places = [self._place()] * len(self._space) if self.places is not None else []
        if shown:
            self.thought_chars += len(shown)
            self._add(Reasoning(shown))

    def drop_space(self) -> None:
        self._space = ""

    def begin_part(self, after: bool) -> None:
        """Puts a line break between a message and the one of its kind that it comes `after`."""
        self._space = "\n" if after else ""
        self._space_places = [self._place()]

    def call(self, name: str) -> None:
        digest = hashlib.sha256(f"{self._session}/{self.calls}".encode()).hexdigest()
        self._add(CallStart(self.calls, digest[:24], name))
        self.calls += not self.muted
        self._space, self.has_text = "", False

    def arguments(self, text: str) -> None:
        if text := unmarked(text):
            self._add(CallArguments(self.calls - 1, text))

    def _add(self, event: Text | Reasoning | CallStart | CallArguments) -> None:
        last = self.ready[-1] if self.ready else None
        if self.muted:
            return
        if not isinstance(event, CallStart) and isinstance(last, type(event)):
            self.ready[-1] = event._replace(text=last.text + event.text)
        else:
            self.ready.append(event)


class Reader:
    """A streaming parser of one choice's output. What is no call of a known tool stays text.

    Thinking may begin before the answer's text and after a call. A later marker is only quoted,
    unless it is a special token. Nothing in thinking is a call, nor is anything in such a quote.
    """

    def __init__(self, syntax: Syntax, reading: Reading, session: str, opened: bool) -> None:
        self.thinking = opened  # at first, whether the prompt has opened it
        self.is_done = False  # all further output is text, and none is held back
        self._syntax, self._reading = syntax, reading
        self._calls = syntax.calls if reading.tools else None
        self._scanner, self._out = Scanner(), _Events(session, lambda: self.place)
        self._chars = 0
        self._begun = reading.begun
        self._out.has_text = reading.begun == "answer"
        self._parser = self._messages(syntax.channels) if syntax.channels else self._turn()

    @property
    def calls(self) -> int:
        return self._out.calls

    @property
    def place(self) -> int:
        """How many characters have been parsed, not counting marks."""
        return self._chars - len(unmarked(self._scanner.text))

    def places(self) -> list[int]:
        """The place of each character of the text since the last call. The first one has none."""
        places, self._out.places = self._out.places, []
        return places or []

    def read(self, text: str) -> None:
        self._chars += len(unmarked(text))
        self._scanner.text += text
        next(self._parser, None)

    def finish(self, stopped: bool) -> None:
        """Releases what was held back. `stopped` is false if the output was cut short."""
        self.read(STOP if stopped else CUT)
        if not self.calls:
            self._out.text("", hold=False)

    @property
    def thought_chars(self) -> int:
        return self._out.thought_chars

    def events(self) -> list[Event]:
        """The events since the last call."""
        events, self._out.ready = self._out.ready, []
        return events

    def _text(self, text: str) -> None:
        self._out.text(text, hold=bool(self._reading.tools))

    def _turn(self) -> Waits[None]:
        scanner, thinking, calls = self._scanner, self._syntax.thinking, self._calls
        answer = self._syntax.answer
        if self._begun == "answer":
            answer = Span(close=answer.close or self._syntax.answer_after_thinking.close)
        elif self.thinking or (yield from scanner.peek(rf"\s*{exact(thinking.open)}", True)):
            yield from self._think()
            if self._syntax.answer_after_thinking.close and not self._reading.inline:
                answer = self._syntax.answer_after_thinking
        elif self._syntax.thinks and not self._reading.inline:
            yield from scanner.accept(rf"\s*{exact(thinking.close)}\s*")
        is_text = answer.open and (yield from scanner.accept(rf"\s*{exact(answer.open)}"))
        if calls and calls.bare and not is_text:
            yield from self._block(calls, "")
        yield from self._answer(answer)

    def _answer(self, answer: Span) -> Waits[None]:
        scanner, thinking, calls = self._scanner, self._syntax.thinking, self._calls
        openers = [*calls.openers] if calls else []
        special = is_marked(thinking.open[:1])
        markers = [*openers, thinking.open if calls or special else ""]
        patterns = [exact(marker) for marker in markers if marker]
        if answer.close:
            patterns.append(rf"(?P<close>\s*{exact(answer.close)}\s*(?={END}))")
        self.is_done = not (patterns or calls)
        while found := (yield from scanner.until("|".join(patterns), self._text)):
            if found[0] == thinking.open and (special or not self._out.has_text):
                yield from self._think()
            elif found[0] == thinking.open:
                yield from self._quote(openers)
            elif calls and found[0] in openers:
                yield from self._block(calls, scanner.take(len(found[0])))
            else:
                scanner.take(len(found[0]))

    def _think(self) -> Waits[None]:
        """Reads thinking from its start, and any that follows at once."""
        scanner, out, inline = self._scanner, self._out, self._reading.inline
        opening, close = rf"\s*{exact(self._syntax.thinking.open)}", self._syntax.thinking.close
        while True:
            begins, self._begun = not inline and self._begun != "thinking", None
            if begins and (yield from scanner.accept(opening, True)):
                out.drop_space()
            self.thinking = True
            if begins:
                yield from scanner.accept(r"\s*")
            found = yield from scanner.until(exact(close), self._text if inline else out.reasoning)
            closing = scanner.take(len(close)) if found else ""
            self.thinking = False
            if inline:
                self._text(closing)
            else:
                out.drop_space()
                if not out.has_text:
                    yield from scanner.accept(r"\s*")
            if not (yield from scanner.peek(opening, True)):
                return

    def _quote(self, openers: list[str]) -> Waits[None]:
        """Reads from a thinking marker inside the text. A call waits to see if that is closed."""
        scanner, thinking = self._scanner, self._syntax.thinking
        self._text(scanner.take(len(thinking.open)))
        markers = "|".join(exact(marker) for marker in (thinking.close, *openers) if marker)
        if (yield from scanner.until(markers, self._text)):
            held: list[str] = []
            if (yield from scanner.until(exact(thinking.close), held.append)):
                self._text("".join(held))
            else:
                scanner.text = "".join(held) + scanner.text

    def _block(self, calls: Calls, held: str) -> Waits[None]:
        """Reads calls and the fixed text around them, in any order: models are careless with it."""
        scanner, (long, short) = self._scanner, _fillers(calls)
        closer = atoms(calls.tail.rstrip())[-1:]
        closes = bool(closer) and (is_tag(closer[0]) or closer == ["]"])
        last = None  # whether the last thing in the block was a call, or an object that is text
        while True:
            found = yield from scanner.accept(r"\s*")
            held += found[0] if found else ""
            called, text = yield from self._call(calls)
            if called or text:
                self._text("" if called else held + text)
                held, last = "", called
                if called or not calls.bare:
                    continue
            elif found := (yield from scanner.accept(long)) or (yield from scanner.accept(short)):
                held += found[0]
                if not (closes and found[0] in closer and last is not None):
                    continue
            self._text(held.removeprefix(held.rstrip()) if last else held)
            return

    def _call(self, calls: Calls) -> Waits[tuple[bool, str]]:
        """Reads a call if one begins here. Otherwise returns any text that it has read."""
        scanner, parameters = self._scanner, calls.parameters
        if parameters is None:
            opening = r"(?=\{)"
        else:
            starts = (loose(text) for text in (parameters.key, parameters.close) if text.strip())
            opening = loose(parameters.open) or f"(?={'|'.join(starts)})"
        middles = "|".join(map(loose, calls.middles))
        middles += "|" * all(map(is_tag, atoms(calls.middles[-1])))  # which may be left out
        head = rf"{loose(calls.object_head)}{_NAME}\s*(?:{middles})\s*{opening}"
        found = yield from scanner.peek(head)
        if found and found["name"] in self._reading.tools:
            scanner.take(found.end())
            self._begin(found["name"])
            if parameters is not None:
                types = self._reading.tools[found["name"]]
                reader = ParameterReader(scanner, calls, parameters, types)
                yield from reader.read(self._out.arguments)
            elif (yield from read_json(scanner, self._out.arguments)) and calls.object_head:
                yield from read_json(scanner, lambda _: None, calls.object_head.count("{"))
            return True, ""
        if calls.object_head and (yield from scanner.peek(rf'\{{\s*"(?:{_FIRST_KEY})"\s*:')):
            parts: list[str] = []
            yield from read_json(scanner, parts.append)
            return self._whole_call(text := "".join(parts)), text
        return False, ""

    def _whole_call(self, text: str) -> bool:
        """Takes a call whose object is laid out in some other way."""
        try:
            call = json.loads(unmarked(text))
        except (ValueError, RecursionError):
            return False
        call = call["function"] if isinstance(call.get("function"), dict) else call
        name = next((call[key] for key in _NAME_KEYS if key in call), None)
        arguments = next((call[key] for key in _ARGUMENT_KEYS if key in call), None)
        if not isinstance(name, str) or name not in self._reading.tools:
            return False
        self._begin(name)
        if not isinstance(arguments, str):
            arguments = "{}" if arguments is None else dumps(arguments)
        self._out.arguments(arguments)
        return True

    def _begin(self, name: str) -> None:
        single = self._calls is not None and self._calls.between is None
        self._out.muted |= self.calls > 0 and (single or not self._reading.parallel)
        self._out.call(name)

    def _messages(self, channels: Channels) -> Waits[None]:
        """Reads Harmony's messages. Each is thinking, text or a call, as its header says."""
        scanner, out = self._scanner, self._out
        end = "|".join(map(exact, (channels.end, *channels.finals)))
        end += f"|(?={exact(channels.start)})"
        begins = "|".join(map(exact, (channels.start, channels.channel, "to=")))
        begins = rf"\s*(?=(?:assistant\s*)?(?:{begins}))"
        header = rf"{begins}(.{{0,200}}?){exact(channels.message)}"
        unmarked_text = rf"{begins}(.{{0,200}}?{exact(channels.channel)}(?:final|analysis))\s"
        if self._begun == "answer" and (closing := (yield from scanner.until(end, self._text))):
            scanner.take(len(closing[0]))
        while not scanner.ended:
            found = (yield from scanner.accept(header, True)) or (
                yield from scanner.accept(unmarked_text, True)
            )
            if not found and (yield from scanner.peek(rf"{begins}.{{0,200}}{END}")):
                return  # it ends inside a header
            fields = found[1] if found else ""
            name = to[1] if (to := _RECIPIENT.search(fields)) else None
            thinks = f"{channels.channel}analysis" in fields or (self.thinking and not found)
            if name is not None and name in self._reading.tools:
                self._begin(name)
                emit = out.arguments
                if (yield from scanner.peek(rf"\s*(?:{end}|{STOP})")):
                    emit("{}")
            elif thinks and not self._reading.inline:
                self.thinking, emit = True, out.reasoning
                out.begin_part(after=out.thought_chars > 0)
            else:
                emit = self._text
                if not (yield from scanner.peek(f"{end}|{END}")):
                    out.begin_part(after=out.has_text)
            if not found and not scanner.ended:
                emit(scanner.take(1))
            if closing := (yield from scanner.until(end, emit)):
                scanner.take(len(closing[0]))
            if self.thinking:
                out.drop_space()
            self.thinking = False
