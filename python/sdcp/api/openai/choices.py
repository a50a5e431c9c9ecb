"""Begins all the choices of a request, or takes over those of a response that was cut off."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Self

from sdcp.aio import together
from sdcp.api.http.sse import Cursor
from sdcp.api.openai.errors import to_json
from sdcp.api.openai.replies import ChatReply, Reply, TextReply
from sdcp.api.openai.schema import ChatBody, Generate, TextBody
from sdcp.frontend.completion import Completion, ServedModel
from sdcp.frontend.prepare import PreparedRequest
from sdcp.router.generation import Generation
from sdcp.router.request import UnknownSession
from sdcp.router.service import Router


class ResumeNote(NamedTuple):
    """What another router needs to continue a response. It is stored with the first choice.

    Other releases read its encoding, so the keys never change. The body's are the HTTP API's own.
    """

    body: Generate
    created: int
    others: list[str]  # the sessions of the other choices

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


async def begin(router: Router, order: PreparedRequest, scope: bytes, stack: ExitStack) -> Reply:
    """All the choices or none: the stack cancels those that began."""
    started: dict[int, Completion] = {}
    created = int(time.time())

    async def start(index: int, note: bytes | None) -> None:
        prompt, choice = divmod(index, order.body.n)
        completion = await Completion.start(
            router, order.model, order.prompts[prompt], order.params, choice, scope, note
        )
        started[index] = stack.enter_context(completion)

    indices = range(len(order.prompts) * order.body.n)
    if order.body.sdcp.resumable:  # the response is named after its first choice, which lists all
        await together(start(index, b"") for index in indices[1:])
        others = [started[index].id for index in indices[1:]]
        await start(0, ResumeNote(order.body, created, others).encode())
    else:
        await together(start(index, None) for index in indices)
    return _reply(order, [started[index] for index in indices], created)


async def take_over(
    router: Router,
    find_model: Callable[[str], ServedModel],
    response_id: str,
    event_id: str,
    scope: bytes,
    stack: ExitStack,
) -> tuple[Reply, Cursor]:
    """Brings each choice to the state that it had when the event was sent."""
    Cursor.check(event_id)
    adopted: dict[str, Generation] = {}

    async def adopt(label: str) -> None:
        adopted[label] = await router.adopt(label, scope)
        stack.callback(adopted[label].cancel)

    first = response_id.partition("-")[2]
    await adopt(first)
    if not (written := adopted[first].request.note):
        raise UnknownSession
    note = ResumeNote.decode(written)
    await together(map(adopt, note.others))
    generations = [adopted[label] for label in (first, *note.others)]
    body, model = note.body, find_model(generations[0].request.target.name)
    order = PreparedRequest(
        body, model, [g.request.prompt for g in generations[:: body.n]], body.params()
    )
    completions = [Completion.resume(generation, model, order.params) for generation in generations]
    reply, cursor = _reply(order, completions, note.created), Cursor.at(event_id, len(adopted))
    for index, completion in enumerate(completions):
        async for delta in completion.skip(cursor.tokens(index)):
            reply.event(index, delta)
        if cursor.finished(index):  # it still counts in the usage
            await completion.wait()
    return reply, cursor


def _reply(order: PreparedRequest, completions: Sequence[Completion], created: int) -> Reply:
    kind = ChatReply if isinstance(order.body, ChatBody) else TextReply
    return kind(order, completions, created)
