"""Reads a chat's messages from stdin, and shows its answers."""

import io
import os
import sys
from contextlib import suppress

from sdcp.cli import output
from sdcp.errors import SdcpError

MAX_MESSAGE_BYTES = 1 << 20
QUOTES = '"""'
_TOO_LONG = f"a message may have at most {MAX_MESSAGE_BYTES:,} bytes"
_BOM = "\ufeff"
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


class Keyboard:
    """Gives a message for each line of stdin, or for the lines between triple quotes."""

    def __init__(self) -> None:
        if sys.stdin is None:
            raise SdcpError("standard input is closed")
        self.interactive = sys.stdin.isatty()
        # With stdout redirected, `input` would write its prompt among the answers.
        self._edits = self.interactive and sys.stdout is not None and sys.stdout.isatty()
        if isinstance(sys.stdin, io.TextIOWrapper):  # lines end with LF, CRLF or CR
            encoding = sys.stdin.encoding if self._edits else "utf-8"
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
        if self._edits:
            with suppress(ImportError):
                import readline  # `input` edits lines once this is imported

                if "libedit" not in (readline.__doc__ or ""):
                    readline.parse_and_bind("set enable-bracketed-paste on")

    def message(self) -> str | None:
        """The next message, or None at the end of the input."""
        line = self._line(">>> ")
        if line is None or not line.startswith(QUOTES):
            return line
        lines, size = [line.removeprefix(QUOTES)], len(line)
        while not lines[-1].rstrip().endswith(QUOTES) and (line := self._line("... ")) is not None:
            lines.append(line)
            if (size := size + len(line.encode(errors="replace")) + 1) > MAX_MESSAGE_BYTES:
                raise SdcpError(_TOO_LONG)
        return "\n".join(lines).rstrip().removesuffix(QUOTES).strip("\n")

    def _line(self, prompt: str) -> str | None:
        try:
            if self._edits:
                return input(prompt)
            if self.interactive:
                output.note(prompt, end="")
            text = sys.stdin.readline(MAX_MESSAGE_BYTES + len(f"{_BOM}\n"))
            line = text.removeprefix(_BOM).removesuffix("\n")
            if len(line.encode()) > MAX_MESSAGE_BYTES:
                raise SdcpError(_TOO_LONG)
            return line if text else None
        except EOFError:
            return None
        except UnicodeEncodeError:  # of a byte that was escaped
            raise SdcpError("standard input is not UTF-8") from None
        except OSError as error:
            raise SdcpError(f"cannot read standard input: {error.strerror}") from None


class Screen:
    """Shows one answer: its text on stdout, and its thinking on stderr, dimmed on a terminal."""

    def __init__(self) -> None:
        styled = os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR")
        self._dims = styled and sys.stderr is not None and sys.stderr.isatty()
        self._thinking: bool | None = None  # of the text that was shown last

    def show(self, text: str, thinking: bool) -> None:
        text = output.inert(text)
        if thinking != self._thinking:
            self._end_part()
            text = f"Thinking: {text}" if thinking else text
        self._thinking = thinking
        if thinking:
            output.note(f"{_DIM}{text}{_PLAIN}" if self._dims else text, end="")
        else:
            output.write(text)

    def end(self, answered: bool) -> None:
        """Ends the last line. An answer without text is an empty line."""
        if answered and self._thinking is not False:
            self.show("", False)
        self._end_part()

    def _end_part(self) -> None:
        if self._thinking:
            output.note("\n")
        elif self._thinking is not None:
            output.write("\n")
