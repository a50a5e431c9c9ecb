"""Checks of the Responses API's objects and streams, against the types of OpenAI's client."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
_TEXTS = {"output_text": "text", "reasoning_text": "text"}
_TEXTS |= {"function_call_arguments": "arguments", "custom_tool_call_input": "input"}


def valid(response):
    """The client itself builds its objects without validating them."""
    return Response.model_validate(response, strict=True)


def events_of(text):
    """The events of a stream's text, each of which is valid and has its type as its name."""
    events = []
    for block in text.split("\n\n")[:-1]:
        if block != ":":
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {_EVENT.validate_python(events[-1], strict=True).type}"
    return events


def check_stream(events):
    """Returns the last response of a whole stream, whose events must build just that."""
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    assert events[0]["type"] == "response.created" and events[0]["response"]["output"] == []
    done, item, text = [], None, ""
    for event in events:
        kind, _, phase = event["type"].removeprefix("response.").partition(".")
        assert event.get("output_index", len(done)) == len(done)
        if (kind, phase) == ("output_item", "added"):
            assert item is None
            item, text = event["item"], ""
        elif kind == "output_item":
            assert event["item"]["id"] == item["id"] and said(event["item"]) == text
            done, item = [*done, event["item"]], None
        elif phase:
            assert event["item_id"] == item["id"]
            text += event.get("delta", "")
            assert phase != "done" or kind not in _TEXTS or event[_TEXTS[kind]] == text
    assert item is None and events[-1]["response"]["output"] == done
    return events[-1]["response"]


def said(item):
    return (
        item["content"][0]["text"]
        if "content" in item
        else item.get("arguments", item.get("input"))
    )


def gist(response):
    return [(item["type"], said(item)) for item in response["output"]]
