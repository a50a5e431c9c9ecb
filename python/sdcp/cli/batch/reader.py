"""Reads a batch's input: one request on each line."""

import codecs
import hashlib
import io
import json
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from sdcp.errors import SdcpError

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
MAX_LINE_BYTES = 16 << 20
MAX_LINES = 10_000_000
MAX_ID_CHARS = 512
_MAX_LONG_LINE_BYTES = 1 << 30  # past this, the end of a line is no longer looked for
_SLACK_BYTES = len(codecs.BOM_UTF8 + b"\n")


class Request(NamedTuple):
    """A line that can be sent."""

    line: int
    custom_id: str
    route: str  # one of ROUTES
    body: bytes

    @property
    def digest(self) -> str:
        """Identifies what is asked, whatever the line's place, spacing and escapes."""
        head = json.dumps([self.custom_id, self.route]).encode()
        return hashlib.sha256(head + self.body).hexdigest()[:32]


class BadLine(NamedTuple):
    """A line that cannot be sent, and why."""

    line: int
    custom_id: str | None
    code: str
    message: str


def read(file: IO[bytes], name: str, model: str | None = None) -> Iterator[Request | BadLine]:
    """Yields each line that is not blank, and closes the file. `model` replaces that of every body.

    Raises SdcpError, perhaps only at the end, if the whole file is of another kind.
    """
    count, first, last = 0, b"", b""
    for number, data in enumerate(_lines(file, name), 1):
        if number > MAX_LINES:
            raise SdcpError(f"{name} has over {MAX_LINES:,} lines; split it")
        if stripped := data.strip():
            last = stripped[:1] + stripped[-1:]
            count, first = count + 1, first or last
        if len(data) > MAX_LINE_BYTES:
            yield BadLine(number, None, "line_too_long", f"it is over {MAX_LINE_BYTES:,} bytes")
        elif stripped:
            yield _parse(number, data, model)
    if not count:
        raise SdcpError(f"{name} has no requests")
    if first.startswith(b"[") and last.endswith(b"]") and (count == 1 or first != b"[]"):
        raise SdcpError(
            f"{name} is a JSON array; put one request on each line, as `jq -c .[]` does"
        )
    if (first, last) == (b"{{", b"}}"):
        raise SdcpError(f"{name} is indented JSON; put one request on each line, as `jq -c .` does")


def _lines(file: IO[bytes], name: str) -> Iterator[bytes]:
    """Each line without its ending or a byte order mark. One that is too long loses its middle."""
    # The wrapper only finds the endings: LF, CRLF or CR. Latin-1 gives every other byte back.
    with io.TextIOWrapper(file, "latin-1") as text:

        def line(most: int) -> bytes:
            return text.readline(most).encode("latin-1")

        data = line(MAX_LINE_BYTES + _SLACK_BYTES)
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:4]:
            raise SdcpError(f"{name} is UTF-16 or binary; save it as UTF-8 text")
        while data:
            size, piece, end = len(data), data, b""
            while not piece.endswith(b"\n") and (piece := line(1 << 20)):
                size, end = size + len(piece), piece.rstrip()[-1:] or end
                if size > _MAX_LONG_LINE_BYTES:
                    raise SdcpError(f"{name} has a line of over {_MAX_LONG_LINE_BYTES:,} bytes")
            yield (data + end).removeprefix(codecs.BOM_UTF8).removesuffix(b"\n")
            data = line(MAX_LINE_BYTES + _SLACK_BYTES)


def _parse(number: int, data: bytes, model: str | None) -> Request | BadLine:
    custom_id = None

    def bad(code: str, message: str) -> BadLine:
        return BadLine(number, custom_id, code, message)

    try:
        entry = json.loads(data.decode())
    except UnicodeDecodeError as error:
        return bad("invalid_json_line", f"byte {error.start + 1} is not UTF-8")
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        return bad("invalid_json_line", f"it is not JSON at column {error.pos + 1}: {cause}")
    except (ValueError, RecursionError):
        return bad("invalid_json_line", "it nests too deeply, or has too long a number")
    if not isinstance(entry, dict):
        return bad("invalid_json_line", "it is not a JSON object")
    given = entry.get("custom_id")
    if not isinstance(given, str) or not 1 <= len(given) <= MAX_ID_CHARS:
        wanted = f"a string of 1 to {MAX_ID_CHARS} characters"
        return bad("invalid_custom_id", f"its custom_id must be {wanted}, not {_shown(given)}")
    custom_id = given
    method, route, body = entry.get("method"), entry.get("url"), entry.get("body")
    if method != "POST":
        return bad("invalid_method", f"its method must be POST, not {_shown(method)}")
    if route not in ROUTES:
        return bad(
            "invalid_url", f"its url must be one of {', '.join(ROUTES)}; not {_shown(route)}"
        )
    if not isinstance(body, dict):
        return bad("invalid_body", f"its body must be an object, not {_shown(body)}")
    for member in ("stream", "background"):
        if body.get(member):
            return bad("invalid_body", f"a batch records whole answers, so {member} must be false")
    if model is not None:
        body["model"] = model
    try:
        text = json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, RecursionError):
        return bad("invalid_body", "its body has a number that is not finite, or nests too deeply")
    return Request(number, given, route, text.encode(errors="backslashreplace"))  # lone surrogates


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    return f"{json.dumps(value):.80}"
