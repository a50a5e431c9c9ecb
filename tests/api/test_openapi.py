"""The OpenAPI document, and the version."""

import json
import re
from importlib import metadata

import jsonschema
import pytest

from sdcp.api import dashboard
from tests.api.serving import serve

HI = [{"role": "user", "content": "Hi"}]
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "Snow"}
# A path, a body, and whether both the schema and the server take it.
BODIES = [
    ("/v1/completions", {"prompt": "Hi", "stop": "a", "sdcp": {"drafters": "none"}}, True),
    ("/v1/completions", {"prompt": [1, 2], "stop": ["a"], "sdcp": {"rule": "coupled"}}, True),
    ("/v1/completions", {"prompt": 1}, False),
    ("/v1/completions", {"prompt": "Hi", "sdcp": {"rule": "other"}}, False),
    ("/v1/chat/completions", {"messages": HI, "tool_choice": "none"}, True),
    ("/v1/chat/completions", {"messages": HI, "tool_choice": "other"}, False),
    ("/v1/chat/completions", {"messages": "Hi"}, False),
    ("/v1/chat/completions", {"messages": HI, "top_logprobs": 21, "logprobs": True}, False),
    ("/v1/chat/completions", {"messages": HI, "sdcp": {"drafters": ["none"] * 65}}, False),
    ("/v1/messages", {"messages": [{"role": "user", "content": [RESULT]}], "system": "Hi"}, True),
    ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, False),
    ("/v1/responses/input_tokens", {"input": "Hi", "tool_choice": "none"}, True),
    ("/v1/responses/input_tokens", {"input": HI}, True),
    ("/v1/responses/input_tokens", {"input": 1}, False),
    ("/tokenize", {"messages": HI}, True),
    ("/tokenize", {"content": 1}, False),
    ("/v1/messages/count_tokens", {"messages": []}, False),
]


@pytest.fixture
async def api(toy):
    async with serve(toy) as api:
        api.document = (await api.http.get("/openapi.json")).raise_for_status().json()
        yield api


async def test_the_document_has_every_route_and_no_other(api):
    app = api.server.config.app
    while not hasattr(app, "routes"):
        app = app.app
    routes = [route for route in app.routes if route.path not in dashboard.FILES]
    served = {(route.path_format, method.lower()) for route in routes for method in route.methods}
    paths = api.document["paths"]
    listed = {(path, method): each for path in paths for method, each in paths[path].items()}
    assert set(listed) == served
    assert len({each["operationId"] for each in listed.values()}) == len(listed)

    schemas = api.document["components"]["schemas"]
    assert set(re.findall(r'schemas/([^"]+)', json.dumps(api.document))) == set(schemas)
    assert all(re.fullmatch("[A-Z][a-zA-Z]+", name) for name in schemas)
    version = metadata.version("sdcp")
    assert (await api.http.get("/version")).json() == {"version": version}
    assert api.document["info"]["version"] == version


async def test_the_schemas_agree_with_the_server(api):
    def is_valid(instance, part):
        schema = part["content"]["application/json"]["schema"] | api.document
        return jsonschema.Draft202012Validator(schema).is_valid(instance)

    for path, members, is_sound in BODIES:
        body = members if path.startswith("/v1/responses") else members | {"max_tokens": 1}
        operation = api.document["paths"][path]["post"]
        reply = await api.http.post(path, json=body)
        assert is_valid(body, operation["requestBody"]) == reply.is_success == is_sound, body
        assert is_sound or is_valid(reply.json(), operation["responses"]["400"])
