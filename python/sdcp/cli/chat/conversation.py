"""A chat's history, and the streamed request of each turn."""

import json
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import httpx

from sdcp.cli import output
from sdcp.cli.endpoint import refusal
from sdcp.errors import SdcpError, one_line

Json = dict[str, Any]
Show = Callable[[str, bool], None]  # takes text, and whether it is thinking


class TurnFailed(SdcpError):
    """A message got no answer, and has not joined the history."""


class Conversation:
    """Sends each message with all before it. `fields` are the other members of every request."""

    def __init__(self, http: httpx.Client, system: str | None, fields: Json) -> None:
        self._http = http
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._fields = fields
        self.history: list[Json] = []  # a user's message and the answer, in turn

    def say(self, text: str, show: Show) -> str:
        """Shows the answer as it comes, and returns its finish reason.

        If KeyboardInterrupt cuts it short, the part that came joins the history.
        """
        asked = {"role": "user", "content": text}
        answer, finish = {"role": "assistant", "content": ""}, None
        try:
            with closing(self._choices([*self._system, *self.history, asked])) as choices:
                for choice in choices:
                    for member in ("reasoning_content", "content"):
                        if piece := choice["delta"].get(member):
                            answer[member] = answer.get(member, "") + piece
                            show(piece, member != "content")
                    finish = choice.get("finish_reason") or finish
        except KeyboardInterrupt:
            if answer["content"]:
                self.history += [asked, answer]
            raise
        except httpx.RequestError as error:
            raise TurnFailed(f"the connection to the server failed: {one_line(error)}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TurnFailed("the server's answer is not a stream of chat chunks") from None
        if finish is None:
            raise TurnFailed("the server ended the answer early")
        self.history += [asked, answer]
        return str(finish)

    def _choices(self, messages: list[Json]) -> Generator[Json, None, None]:
        body = json.dumps({**self._fields, "messages": messages, "stream": True})
        with self._http.stream("POST", "/v1/chat/completions", content=body) as response:
            if response.status_code != 200:
                response.read()
                code, message = refusal(response)
                if code == "context_length_exceeded" and self.history:
                    message = f"{message.rstrip('.')}; /undo or /clear makes room"
                raise TurnFailed(message)
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise TurnFailed(output.printable(event["error"]["message"]))
                    yield from event["choices"]
