"""Anthropic's client on a server, and replies that are checked against that client's types."""

import json

import anthropic
import pydantic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent

_EVENTS = [*map(pydantic.TypeAdapter, (RawMessageStreamEvent, BetaRawMessageStreamEvent))]


def client_of(api, key="unused"):
    return anthropic.AsyncAnthropic(
        base_url=api.server.url,
        api_key=key,
        max_retries=0,
        open_telemetry=False,
        http_client=anthropic.DefaultAsyncHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


def check_known(value):
    """The client's types let any other member pass."""
    if isinstance(value, pydantic.BaseModel):
        assert set(value.model_extra) <= {"sdcp"}
        value = [getattr(value, name) for name in type(value).model_fields]
    for item in value if isinstance(value, list) else ():
        check_known(item)


def message_in(response):
    for kind in (Message, BetaMessage):
        check_known(kind.model_validate_json(response.raise_for_status().text, strict=True))
    return response.json()


def error_in(response):
    """The status, the type and the message."""
    check_known(body := ErrorResponse.model_validate_json(response.text, strict=True))
    assert body.request_id == response.headers["request-id"]
    return response.status_code, body.error.type, body.error.message


def events_in(response):
    """(id, event) for each event."""
    *frames, rest = response.raise_for_status().text.split("\n\n")
    assert not rest and response.headers["request-id"]
    events = []
    for frame in frames:
        lines = dict(line.split(": ", 1) for line in frame.split("\n"))
        event = json.loads(lines["data"])
        assert lines["event"] == event["type"]
        if event["type"] == "error":
            check_known(ErrorResponse.model_validate(event, strict=True))
        elif event != {"type": "ping"}:
            for kind in _EVENTS:
                check_known(kind.validate_json(lines["data"], strict=True))
        events.append((lines.get("id"), event))
    return events


def folded(events):
    """The message that a stream spells. It checks the order of the events."""
    start, *middle, ending, stop = [event for _, event in events if event["type"] != "ping"]
    types = [event["type"] for event in (start, ending, stop)]
    assert types == ["message_start", "message_delta", "message_stop"]
    content, block = [], None
    for event in middle:
        assert event["index"] == len(content)
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block, written = dict(event["content_block"]), ""
        elif event["type"] == "content_block_stop":
            content.append(block | {"input": json.loads(written)} if "input" in block else block)
            block = None
        elif event["delta"]["type"] == "input_json_delta":
            written += event["delta"]["partial_json"]
        else:
            member = event["delta"]["type"].removesuffix("_delta")
            block[member] += event["delta"][member]
    assert block is None
    return start["message"] | ending["delta"] | {"content": content, "usage": ending["usage"]}


def gist(message):
    """A message without what differs from one request to the next."""
    usage = message["usage"]
    return {
        "content": [{k: v for k, v in block.items() if k != "id"} for block in message["content"]],
        "stop": (message["stop_reason"], message["stop_sequence"]),
        "input": usage["input_tokens"] + usage["cache_read_input_tokens"],
        "output": usage["output_tokens"],
        "thinking": usage.get("output_tokens_details", {}).get("thinking_tokens"),
    }
