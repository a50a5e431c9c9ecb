"""A batch's output file, which is also the only record of its progress.

A line's `id` holds this format's version and the digest of the request that the line answers.
"""

import codecs
import fcntl
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from sdcp.cli.batch.reader import BadLine, Request
from sdcp.cli.batch.spool import Spool
from sdcp.errors import SdcpError

VERSION = 1
_ID = f"batch_req_sdcp{VERSION}_"
_START = f'{{"id":"{_ID}'.encode()
_ANY_START = re.compile(rb'\{"id":"batch_req_sdcp(\d{1,9})_')
_HEAD_BYTES = 1 << 16


class Answer(NamedTuple):
    """What the server said to a request."""

    status: int
    request_id: str
    body: Any
    error: tuple[str, str] | None = None  # a code and a message, unless it succeeded


class Results:
    """Appends lines to the output. Make one with `open_results`."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path
        self._failure: OSError | None = None

    def add_answer(self, request: Request, answer: Answer) -> None:
        response = {
            "status_code": answer.status,
            "request_id": answer.request_id,
            "body": answer.body,
        }
        error = answer.error and _error(request.line, *answer.error)
        self._add(request.digest, request.custom_id, response, error)

    def add_bad_line(self, bad: BadLine) -> None:
        self._add(f"line{bad.line}", bad.custom_id, None, _error(bad.line, bad.code, bad.message))

    def _add(self, name: str, custom_id: str | None, response: object, error: object) -> None:
        entry = {"id": _ID + name, "custom_id": custom_id, "response": response, "error": error}
        data = json.dumps(entry, separators=(",", ":")).encode() + b"\n"
        with _explained(self._path):
            if self._failure is not None:  # only the last line may be torn
                raise self._failure
            try:
                while data:
                    data = data[os.write(self._file.fileno(), data) :]
            except OSError as error:
                self._failure = error
                raise


def _error(line: int, code: str, message: str) -> dict[str, Any]:
    return {"code": code, "message": f"line {line}: {message}", "line": line}


@contextmanager
def open_results(path: Path, spool: Spool, models: Collection[str]) -> Iterator[Results]:
    """Locks the output, and marks the requests that it answers.

    Failures and a torn last line are removed, to be tried again. A file is refused untouched
    unless each of its answers is to a request in `spool`, and from one of `models`.
    """
    with ExitStack() as stack:
        with _explained(path):
            file = _locked(path, stack)
            if not _check(file, path, spool, models):
                file = _only_answers(file, path, stack)
        yield Results(file, path)
        with _explained(path):
            os.fsync(file.fileno())


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SdcpError(f"cannot write {path}: {error.strerror}") from None


def _locked(path: Path, stack: ExitStack) -> IO[bytes]:
    if path == Path("-") or (path.exists() and not path.is_file()):
        raise SdcpError(f"the output {path} must be a regular file, since it records the progress")
    file = stack.enter_context(path.open("a+b"))
    if sys.__stderr__ and os.path.sameopenfile(file.fileno(), sys.__stderr__.fileno()):
        raise SdcpError(f"standard error goes to {path} too, and would overwrite the results")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else its holder replaced it
            return file
    except BlockingIOError:
        pass
    raise SdcpError(f"another sdcp batch is writing {path}")


def _check(file: IO[bytes], path: Path, spool: Spool, models: Collection[str]) -> bool:
    """Marks the answered requests. Returns whether the file has only whole lines of answers."""
    clean = True
    for number, data, entry in _entries(file, path):
        clean = clean and entry is not None and data.endswith(b"\n")
        if entry is None:
            continue
        line, digest = spool.find(entry["custom_id"]) or (None, None)
        body = entry["response"]["body"]
        if line is None:
            cause = "which the input does not have"
        elif entry["id"] != f"{_ID}{digest}":
            cause = f"but for another request than is now on line {line} of the input"
        elif "model" in body and str(body["model"]) not in models:
            cause = f"but from the model {json.dumps(body['model']):.200}, which is not served"
        else:
            spool.mark_answered(line)
            continue
        raise SdcpError(
            f"line {number} of {path} answers the custom_id {json.dumps(entry['custom_id']):.200}, "
            f"{cause}; choose another --output, or delete that line"
        )
    return clean


def _entries(file: IO[bytes], path: Path) -> Iterator[tuple[int, bytes, dict[str, Any] | None]]:
    """Each line's number, bytes and successful answer, which is None for a line to be removed."""
    file.seek(0)
    for number, head in enumerate(iter(lambda: file.readline(_HEAD_BYTES), b""), 1):
        data = head.removeprefix(codecs.BOM_UTF8)
        start = _ANY_START.match(data)
        if start and int(start[1]) != VERSION:
            raise SdcpError(f"{path} has version {int(start[1])}; this sdcp reads only {VERSION}")
        if start and not data.endswith(b"\n"):
            data += file.readline()
        try:
            entry = _success(json.loads(data.decode()) if start else None)
        except (ValueError, LookupError, TypeError, RecursionError):
            # After a power cut, the end of a file may be zeros.
            written = data.rstrip(b"\0") if number > 1 else data
            torn = not data.endswith(b"\n") and _START.startswith(written[: len(_START)])
            if data.strip() and not (torn and not file.read(1)):
                raise SdcpError(
                    f"line {number} of {path} is not a result of sdcp batch, so the file is left "
                    "as it is; choose another --output" + ", or delete that line" * (number > 1)
                ) from None
            entry = None
        yield number, data, entry


def _success(entry: Any) -> dict[str, Any] | None:
    """The entry, or None for a failure. Raises LookupError or TypeError if it is neither."""
    if entry["error"] is not None:
        return None
    if not isinstance(entry["custom_id"], str) or not isinstance(entry["response"]["body"], dict):
        raise TypeError
    return dict(entry)


def _only_answers(file: IO[bytes], path: Path, stack: ExitStack) -> IO[bytes]:
    """Replaces the file atomically with one of its answers alone, which is locked beforehand."""
    real = path.resolve()
    descriptor, name = tempfile.mkstemp(dir=real.parent, prefix=".sdcp-batch-")
    try:
        staged = stack.enter_context(open(descriptor, "wb", buffering=0))  # noqa: SIM115
        fcntl.flock(staged, fcntl.LOCK_EX)
        with open(descriptor, "wb", closefd=False) as buffered:
            for _, data, entry in _entries(file, path):
                if entry is not None:
                    buffered.write(data.rstrip() + b"\n")
        os.fsync(descriptor)
        shutil.copymode(real, name)
        os.replace(name, real)
    except BaseException:
        os.unlink(name)
        raise
    return staged
