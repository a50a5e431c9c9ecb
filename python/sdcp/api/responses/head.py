"""What is stored of a response before its output, from which any router can continue it."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from sdcp.frontend.chat.reader import Reading
from sdcp.frontend.params import Params
from sdcp.frontend.request import Json, Request


class Head(NamedTuple):
    """The response object as it begins, and how its output is read. It is its job's `Note`.

    Other releases read its encoding, so the keys never change.
    """

    response: Json
    reading: Reading
    stop: Sequence[str]
    min_tokens: int
    logprobs: int | None
    others: Sequence[str] = ()  # a response has one choice

    def request(self) -> Request:
        return Request(
            [], Params(stop=self.stop, min_tokens=self.min_tokens, logprobs=self.logprobs)
        )

    def encode(self) -> Json:
        return {
            "response": self.response,
            "types": self.reading.tools,
            "inline": self.reading.inline,
            "parallel": self.reading.parallel,
            "stop": self.stop,
            "min_tokens": self.min_tokens,
            "logprobs": self.logprobs,
        }

    @classmethod
    def decode(cls, stored: Json) -> Self:
        reading = Reading(stored["types"], stored["parallel"], stored["inline"])
        return cls(
            stored["response"], reading, stored["stop"], stored["min_tokens"], stored["logprobs"]
        )
