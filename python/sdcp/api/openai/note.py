"""The stored form of a resumable response."""

import json
from typing import NamedTuple, Self

from sdcp.api.http.responses import to_json
from sdcp.api.openai.schema import ChatBody, Generate, TextBody
from sdcp.frontend.chat.reader import Reading
from sdcp.frontend.chat.toolset import ToolSet
from sdcp.frontend.request import Request
from sdcp.router.request import UnknownSession


class ResumeNote(NamedTuple):
    """What another router needs to continue a response. It is stored with the first choice.

    Other releases read its encoding, so the keys never change. The body's are the HTTP API's own.
    """

    body: Generate
    created: int
    others: list[str]  # the sessions of the other choices
    reading: Reading | None = None

    def request(self) -> Request:
        return self.body.request()

    def encode(self) -> bytes:
        reading = self.reading
        return to_json(
            {
                "chat": isinstance(self.body, ChatBody),
                "body": self.body.without_prompts(),
                "created": self.created,
                "others": self.others,
                **({} if reading is None else {"inline": reading.inline, "types": reading.tools}),
                **({"begun": reading.begun} if reading and reading.begun else {}),
            }
        )

    @classmethod
    def decode(cls, data: bytes) -> Self:
        stored = json.loads(data)
        if "chat" not in stored:  # another API's
            raise UnknownSession
        body = (ChatBody if stored["chat"] else TextBody).model_validate(stored["body"])
        reading = None
        if isinstance(body, ChatBody):  # the first release stored neither key, and kept thinking
            request = body.request()
            tools = ToolSet(request.tools, request.tool_choice)
            types = stored.get("types", {name: {} for name in tools.names})
            reading = Reading(
                types, tools.parallel, stored.get("inline", True), stored.get("begun")
            )
        return cls(body, stored["created"], stored["others"], reading)
