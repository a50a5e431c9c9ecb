"""Puts a request's input together with what it names of stored responses."""

from collections.abc import Awaitable, Callable
from typing import Self

from sdcp.api.http.body import Body
from sdcp.api.http.responses import ApiError
from sdcp.api.responses.items import MAX_ITEMS, Input, Item, ItemReference
from sdcp.api.responses.schema import CreateBody
from sdcp.api.responses.store import Document, StoredResponse, UnknownResponse
from sdcp.api.responses.writer import response_of
from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Json

MAX_HISTORY_BYTES = 16 << 20  # of the stored JSON that one request draws on
MAX_REFERENCED = 1024  # responses


class _Stored(Body):
    input: Input


class History:
    """A request's input, and the stored documents that complete it."""

    def __init__(self, body: CreateBody) -> None:
        self.size_bytes = 0  # of those documents
        self._body = body
        self._earlier_input: Document | None = None
        self._ends: dict[str, Document] = {}

    @classmethod
    async def read(cls, body: CreateBody, find: Callable[[str], Awaitable[StoredResponse]]) -> Self:
        history = cls(body)
        named = {response_of(each.id) for each in body.input if isinstance(each, ItemReference)}
        if len(named) > MAX_REFERENCED:
            raise BadParameter("input", f"may refer to items of at most {MAX_REFERENCED} responses")
        if (previous := body.previous_response_id) is not None:
            try:
                documents = (await find(previous)).documents
            except UnknownResponse as error:
                code = "previous_response_not_found"
                raise ApiError(400, str(error), code, "previous_response_id") from None
            if "end" not in documents:
                raise BadParameter("previous_response_id", "names a response that has not ended")
            history._earlier_input = history._counted(documents["input"])
            history._ends[previous] = history._counted(documents["end"])
        for response_id in sorted(named - history._ends.keys()):
            try:
                history._ends[response_id] = history._counted(
                    (await find(response_id)).documents["end"]
                )
            except (UnknownResponse, KeyError):
                break  # `items` names the reference
        return history

    def _counted(self, document: Document) -> Document:
        self.size_bytes += document.plain_bytes
        if self.size_bytes > MAX_HISTORY_BYTES:
            raise BadParameter(
                "input", f"draws on over {MAX_HISTORY_BYTES} bytes of stored responses"
            )
        return document

    def items(self) -> list[Item]:
        """The whole conversation. It blocks."""
        outputs = {key: end.load()["response"].get("output", []) for key, end in self._ends.items()}
        by_id = {item["id"]: item for output in outputs.values() for item in output}
        items: list[Item] = []
        if self._earlier_input is not None:
            earlier = self._earlier_input.load()["items"]
            items = _parsed(earlier + outputs[self._body.previous_response_id or ""])
        for place, item in enumerate(self._body.input):
            if not isinstance(item, ItemReference):
                items.append(item)
            elif item.id in by_id:
                items += _parsed([by_id.pop(item.id)])  # once, or a small body could be huge
            else:
                complaint = "names no item of your stored responses, or names one again"
                raise BadParameter(f"input[{place}].id", complaint)
        if len(items) > MAX_ITEMS:
            raise _too_many()
        return items


def stored_input(items: list[Item]) -> Document:
    """The document from which a later request continues. It blocks."""
    return Document.of({"items": [item.model_dump(exclude_none=True) for item in items]})


def _parsed(items: list[Json]) -> list[Item]:
    if len(items) > MAX_ITEMS:
        raise _too_many()
    return _Stored.model_validate({"input": items}).input


def _too_many() -> BadParameter:
    return BadParameter("input", f"may have {MAX_ITEMS} items, with those of earlier responses")
