"""Standard output and error for the commands."""

import os
import re
import select
import sys
from contextlib import suppress

from sdcp.errors import SdcpError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str) -> None:
    """Writes to stdout, unbuffered, so that a stalled reader holds no lock that the exit needs."""
    if sys.stdout is None:
        raise SdcpError("standard output is closed")
    data = text.encode(sys.stdout.encoding, "replace")
    while data:
        try:
            data = data[os.write(sys.stdout.fileno(), data) :]
        except BlockingIOError:
            select.select([], [sys.stdout], [])
        except BrokenPipeError:
            raise SdcpError("standard output was closed by its reader") from None
        except OSError as error:
            raise SdcpError(f"cannot write to standard output: {error.strerror}") from None


def note(line: str, end: str = "\n") -> None:
    with suppress(OSError, AttributeError):
        sys.stderr.write(line + end)
        sys.stderr.flush()


def printable(text: str) -> str:
    """A peer's words as one line, which cannot drive a terminal."""
    return "".join(c if c.isprintable() else "?" for c in text)


def inert(text: str) -> str:
    """A model's text with no control character but tab and newline, so no escape sequence."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


def table(rows: list[list[str]]) -> str:
    """Aligns rows in columns. Control characters are replaced, since cells may come from peers."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "".join(f"{line}\n" for line in lines)
