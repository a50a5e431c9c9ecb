"""What happened in a run, as text that is the same for the same seed."""

import re
import zlib

from sdcp.cache.base import Log
from sdcp.router.request import Request
from sdcp.transport.base import Response

_SAME_FOR_ALL = ("target", "scope")
_ETAG = re.compile(r'"[0-9a-f]{24}-')  # the log store draws its own nonces


class Trace:
    def __init__(self):
        self.now = None
        self.lines = []

    def add(self, *event):
        text = _ETAG.sub('"', " ".join(map(_describe, event)))
        self.lines.append(f"{self.now():10.6f} {text}")


def _describe(part):
    if isinstance(part, Response):
        body = part.body.decode() if part.status >= 400 else f"{zlib.crc32(part.body):08x}"
        return f"{part.status} {body}"
    if isinstance(part, Request):
        return str({key: value for key, value in vars(part).items() if key not in _SAME_FOR_ALL})
    if isinstance(part, Log):
        return part.etag
    return f"{len(part)} bytes" if isinstance(part, bytes) else str(part)
