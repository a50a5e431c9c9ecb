"""Standard output and error for the commands."""

import os
import select
import sys
from contextlib import suppress

from sdcp.errors import SdcpError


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


def note(line: str) -> None:
    with suppress(OSError, AttributeError):
        sys.stderr.write(f"{line}\n")


def table(rows: list[list[str]]) -> str:
    """Aligns rows in columns. Control characters are replaced, since cells may come from peers."""
    rows = [["".join(c if c.isprintable() else "?" for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "".join(f"{line}\n" for line in lines)
