"""Splits a model's text into content and tool calls as it streams. No I/O.

It goes character by character, so what it has released depends only on the text so far and not on
how that was cut. Resuming a stream relies on it.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection

from sdcp.frontend.events import CallArguments, CallStart, Event, Text
from sdcp.frontend.tools.formats import Format

_KEY = r'\s*"(?:arguments|parameters)"\s*:\s*'
_HEAD = re.compile(rf'\{{\s*"name"\s*:\s*"([^"\\]+)"\s*,{_KEY}\{{')
_FIRST_KEY = re.compile(r'\{\s*"(?:name|arguments|parameters|type)"\s*:')
_BETWEEN = " \t\r\n[],;"


class CallReader:
    """A streaming parser of calls to the tools in `names`. What is not such a call stays text.

    In a format with no opener, calls can only begin the text.
    """

    def __init__(self, form: Format, names: Collection[str], parallel: bool, session: str) -> None:
        self.count = 0
        self._opener, self._closer, self._names = form.opener, form.closer, names
        self._most = None if parallel and not form.single else 1
        self._session = session
        self._state: Callable[[str], None] = self._in_text if form.opener else self._in_block
        self._out: list[Event] = []
        self._arguments = self._text = ""  # released, but not yet in an event
        self._held = ""  # released as content if no call comes of it
        self._mark = ""  # the object or the closer being read
        self._called = False  # in this block
        self._depth = self._keys = 0
        self._quoted = self._escaped = False

    def read(self, text: str, last: bool) -> list[Event]:
        for letter in text:
            self._state(letter)
        if last and (self._held.strip(_BETWEEN) or not self.count):
            self._release()
        self._flush()
        events, self._out = self._out, []
        return events

    def _flush(self) -> None:
        """Makes events of the last call's new arguments, and of the text after them."""
        if self._arguments:
            self._out.append(CallArguments(self.count - 1, self._arguments))
        if self._text:
            self._out.append(Text(self._text))
        self._arguments = self._text = ""

    def _release(self, keep: int = 0) -> None:
        cut = len(self._held) - keep
        self._text += self._held[:cut]
        self._held = self._held[cut:]

    def _in_text(self, letter: str) -> None:
        """Outside calls. White space is held back, since that around a call is not content."""
        self._held += letter
        if self._opener and self._held.endswith(self._opener):
            self._state, self._mark, self._called = self._in_block, "", False
        elif not letter.isspace() and not (
            self._opener and self._opener.startswith(self._held.lstrip())
        ):
            self._release(keep=int(self._opener.startswith(letter)))

    def _in_block(self, letter: str) -> None:
        """Between an opener and its closer, outside any object."""
        self._held += letter
        if not self._mark and letter == "{":
            self._state, self._mark, self._depth, self._keys = self._in_object, letter, 1, 0
            self._quoted = self._escaped = False
        elif self._mark or letter not in _BETWEEN:
            self._mark += letter
            if self._mark == self._closer and self._called:
                self._state, self._held = self._in_text, ""
            elif self._mark == self._opener:  # the last block was never closed
                self._mark = ""
            elif self._mark == self._closer or not (
                self._closer.startswith(self._mark) or self._opener.startswith(self._mark)
            ):
                self._give_up()

    def _give_up(self) -> None:
        self._release()
        self._state = self._in_text

    def _follow(self, letter: str) -> bool:
        """Keeps track of JSON's nesting. True if the letter is outside any string."""
        if self._quoted:
            self._quoted = self._escaped or letter != '"'
            self._escaped = not self._escaped and letter == "\\"
            return False
        self._quoted = letter == '"'
        self._depth += (letter in "{[") - (letter in "}]")
        return True

    def _in_object(self, letter: str) -> None:
        """In a JSON object. A call whose name comes first is streamed, any other read whole."""
        self._held += letter
        self._mark += letter
        if not self._follow(letter):
            return
        if self._depth == 1 and letter == ":":
            self._keys += 1
            if self._keys == 1 and not _FIRST_KEY.fullmatch(self._mark):
                self._give_up()
        elif self._depth == 2 and letter == "{" and self._keys == 2:
            if (head := _HEAD.fullmatch(self._mark)) and head[1] in self._names:
                self._begin(head[1], letter, self._in_arguments)
        elif self._depth == 0:
            self._take_whole()

    def _take_whole(self) -> None:
        try:
            call = json.loads(self._mark)
        except (ValueError, RecursionError):
            call = {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        if not isinstance(name, str) or name not in self._names:
            self._give_up()
        elif isinstance(arguments, str):
            self._begin(name, arguments, self._in_block)
        else:
            written = "{}" if arguments is None else json.dumps(arguments, ensure_ascii=False)
            self._begin(name, written, self._in_block)

    def _begin(self, name: str, arguments: str, then: Callable[[str], None]) -> None:
        self._held, self._mark, self._called = "", "", True
        if self.count == self._most:
            self._state = lambda _letter: None
            return
        self._flush()
        digest = hashlib.sha256(f"{self._session}/{self.count}".encode()).hexdigest()
        self._out.append(CallStart(self.count, digest[:24], name))
        self._arguments = arguments
        self.count += 1
        self._state = then

    def _in_arguments(self, letter: str) -> None:
        self._arguments += letter
        self._follow(letter)
        if self._depth == 1:
            self._state = self._after_arguments

    def _after_arguments(self, letter: str) -> None:
        if not self._follow(letter):
            return
        if self._depth == 0:
            self._state = self._in_block
        elif letter == "<":  # the last brace was left out
            self._state = self._in_block
            self._in_block(letter)
