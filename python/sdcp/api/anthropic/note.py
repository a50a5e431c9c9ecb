"""The stored form of a resumable message."""

import json
from typing import NamedTuple, Self

from sdcp.api.anthropic.schema import MessagesBody
from sdcp.api.http.responses import to_json
from sdcp.frontend.chat.reader import Reading
from sdcp.frontend.params import Params
from sdcp.frontend.request import Request
from sdcp.router.request import NotReady, UnknownSession

_API, _VERSION = "messages", 1
_READING = ("tools", "parallel", "inline", "begun")


class MessageNote(NamedTuple):
    """All that writing a message needs of its request. Another router continues from it."""

    max_tokens: int
    min_tokens: int
    stop_sequences: list[str]
    omits_thinking: bool
    lists_tokens: bool
    reading: Reading

    @classmethod
    def of(cls, body: MessagesBody, reading: Reading) -> Self:
        omits = body.thinking is not None and body.thinking.display == "omitted"
        return cls(
            body.max_tokens, body.min_tokens, body.stop_sequences, omits, body.sdcp.tokens, reading
        )

    @property
    def others(self) -> tuple[str, ...]:
        return ()

    def request(self) -> Request:
        return Request([""], Params(min_tokens=self.min_tokens, stop=self.stop_sequences))

    def encode(self) -> bytes:
        """Other releases read this, so the names of the fields never change within a version."""
        reading = {name: getattr(self.reading, name) for name in _READING}
        members = self._asdict() | {"reading": reading}
        return to_json({"api": _API, "version": _VERSION, **members})

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises UnknownSession for another API's note."""
        try:
            stored = json.loads(data)
        except ValueError:
            raise UnknownSession from None
        if not isinstance(stored, dict) or stored.get("api") != _API:
            raise UnknownSession
        if stored["version"] != _VERSION:
            raise NotReady("a newer release began this message, and only one can resume it")
        stored["reading"] = Reading(**{name: stored["reading"][name] for name in _READING})
        return cls(*(stored[name] for name in cls._fields))
