"""The stored form of a resumable response."""

import json
from typing import NamedTuple, Self

from sdcp.api.http.responses import to_json
from sdcp.api.openai.schema import ChatBody, Generate, TextBody
from sdcp.frontend.request import Request


class ResumeNote(NamedTuple):
    """What another router needs to continue a response. It is stored with the first choice.

    Other releases read its encoding, so the keys never change. The body's are the HTTP API's own.
    """

    body: Generate
    created: int
    others: list[str]  # the sessions of the other choices

    def request(self) -> Request:
        return self.body.request()

    def encode(self) -> bytes:
        return to_json(
            {
                "chat": isinstance(self.body, ChatBody),
                "body": self.body.without_prompts(),
                "created": self.created,
                "others": self.others,
            }
        )

    @classmethod
    def decode(cls, data: bytes) -> Self:
        stored = json.loads(data)
        body = (ChatBody if stored["chat"] else TextBody).model_validate(stored["body"])
        return cls(body, stored["created"], stored["others"])
