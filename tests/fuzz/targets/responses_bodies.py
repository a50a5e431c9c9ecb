"""Requests of the Responses API, served by a real router, verifier and cache on the toy model.

The first byte picks the kind of input. The rest is a body, pairs of bytes that vary a sound body,
or the query with which to retrieve a response. What is served must be valid for OpenAI's client,
the same when it is retrieved, and fit to be continued.
"""

import contextlib
import json
import zlib

from sdcp.api.openai import errors
from sdcp.api.responses.items import messages_of
from sdcp.api.responses.schema import CreateBody
from sdcp.errors import SdcpError
from tests.fuzz.bodies import Variations
from tests.fuzz.serving import check_refusal, exchange, toy_application
from tests.support.responses import check_stream, events_of, valid

PATH = "/v1/responses"
TEXT = {"type": "input_text", "text": "Hi"}
FUNCTION = {"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "a"}
ITEMS = [
    {"role": "developer", "content": [TEXT]},
    {"type": "reasoning", "summary": [], "content": [TEXT]},
    {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}", "namespace": "n"},
    {"type": "custom_tool_call", "call_id": "b", "name": "g", "input": "x"},
    {"type": "function_call_output", "call_id": "a", "output": "y"},
    {"type": "message", "role": "user", "content": "Hi"},
]
BODY = {
    "input": ITEMS,
    "max_output_tokens": 3,
    "tools": [{"type": "custom", "name": "g", "format": GRAMMAR}],
    "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "g"}]},
    "text": {"format": {"type": "text"}, "verbosity": "low"},
    "reasoning": {"effort": "low"},
    "metadata": {"a": "b"},
    "sdcp": {"m_max": 2},
}
VALUES = [False, 2, 20, "x", "user", "assistant", "none", "required", "regex", "json_object"]
VALUES += ["item_reference", "web_search", "resp_" + "A" * 22, {"id": "msg_" + "A" * 22 + "_0"}]
VALUES += [TEXT, [TEXT], *ITEMS, FUNCTION, {"type": "namespace", "name": "n", "tools": [FUNCTION]}]
VALUES += [{"type": "json_schema", "schema": {"default": float("inf")}}]
VARIATIONS = Variations(BODY, CreateBody.model_fields, VALUES)
_RAW, _PAIRS, _QUERY = range(3)


def seeds():
    for extra in ({}, {"stream": True, "top_logprobs": 1}, {"background": True, "stream": True}):
        yield bytes([_RAW]) + json.dumps(BODY | extra).encode()
    for place in range(0, len(VARIATIONS.places), 3):
        yield bytes([_PAIRS, place, place])
    for query in (b"stream=true&starting_after=3", b"stream=true&starting_after=99", b"stream=1"):
        yield bytes([_QUERY]) + query


@contextlib.contextmanager
def target(folder):
    with toy_application(folder, context=2048) as (run, app, _):
        short = json.dumps({"input": "Hi", "max_output_tokens": 3, "background": True}).encode()

        def check(data):
            kind, rest = data[0] % 3, data[1:]
            if kind == _QUERY:
                return run(check_query(app, short, rest))
            # Serving costs a hundred times more than reading, so most raw bodies are only read.
            if kind == _RAW and zlib.crc32(data) % 16:
                return check_reading(rest)
            return run(check_request(app, VARIATIONS.of(rest) if kind == _PAIRS else rest))

        yield check


def check_reading(data):
    try:
        body = CreateBody.parse(data)
        body.shown()
        assert len(messages_of(body.instructions, body.input)) <= 1 + len(body.input)
    except SdcpError as error:
        response = errors.response(error)
        check_refusal(response.status_code, response.body)
        return False
    return True


async def answer(app, method, path, body=b"", query=b""):
    """The response object that a request ends with, or None for a client's error."""
    status, data = await exchange(app, method, path, body, query=query)
    if status != 200:
        return check_refusal(status, data)
    response = json.loads(data) if data[:1] == b"{" else check_stream(events_of(data.decode()))
    assert valid(response).status != "failed", response["error"]
    return response


async def check_request(app, body):
    if (response := await answer(app, "POST", PATH, body)) is None:
        return False
    path = f"{PATH}/{response['id']}"
    if response["status"] == "queued":
        response = await answer(app, "POST", f"{path}/cancel")
    if response["store"]:
        assert await answer(app, "GET", path) == response
        later = json.dumps({"previous_response_id": response["id"]}).encode()
        assert (await exchange(app, "POST", f"{PATH}/input_tokens", later))[0] == 200
        assert (await exchange(app, "DELETE", path))[0] == 200
    return True


async def check_query(app, body, query):
    path = f"{PATH}/{(await answer(app, 'POST', PATH, body))['id']}"
    whole = events_of((await exchange(app, "GET", path, query=b"stream=true"))[1].decode())
    status, data = await exchange(app, "GET", path, query=query)
    await exchange(app, "DELETE", path)
    if status != 200:
        return bool(check_refusal(status, data))
    if data[:1] == b"{":
        assert json.loads(data) == whole[-1]["response"]
        return True
    rest = events_of(data.decode())
    assert rest == whole[len(whole) - len(rest) :] or rest[0]["param"] == "starting_after"
    return True
