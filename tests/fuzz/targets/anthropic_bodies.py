"""Bodies of the Messages API, read as far as the prompt's tokens, and a model's tool input.

The first byte picks the kind of input. The rest is a body, the arguments of a call, or pairs of
bytes that each put one of `VALUES` at one of the places in a sound body.
"""

import contextlib
import json

from sdcp.api.anthropic import errors, opaque
from sdcp.api.anthropic.schema import MessagesBody
from sdcp.api.http.responses import to_json
from sdcp.errors import SdcpError
from sdcp.frontend.chat.toolset import ToolSet
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.prompts import encode
from sdcp.models import Tokenizer
from tests.fuzz.bodies import Variations
from tests.support.tiny_tokenizer import save_tokenizer

TEXT = {"type": "text", "text": "Hi"}
SAID = [
    {"type": "thinking", "thinking": "", "signature": "sdcp1.SG0="},
    {"type": "redacted_thinking", "data": "x"},
    {"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}},
]
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [TEXT], "is_error": True}
BODY = {
    "max_tokens": 2,
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": SAID},
        {"role": "user", "content": [RESULT, TEXT]},
        {"role": "system", "content": "Hi", "clear_at": "never"},
        {"role": "assistant", "content": [TEXT]},
    ],
    "tools": [{"name": "f", "input_schema": {"type": "object"}, "input_examples": [{}]}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
    "stop_sequences": ["a"],
    "sdcp": {"m_max": 2},
}
VALUES = ["user", "assistant", "system", "image", "any", "disabled", "sdcp1.", "sdcp1./w==", "x"]
VALUES += [TEXT, [TEXT], RESULT, *SAID]
VARIATIONS = Variations(BODY, MessagesBody.model_fields, VALUES)
_RAW, _PAIRS, _ARGUMENTS = range(3)


def seeds():
    yield bytes([_RAW]) + json.dumps(BODY).encode()
    for place in range(len(VARIATIONS.places)):
        yield bytes([_PAIRS, place, place])
    for arguments in (b'{"a": [1.5e3, "\\u00e9"]}', b"{'a': NaN}", b"[]"):
        yield bytes([_ARGUMENTS]) + arguments


def check_arguments(text):
    given = opaque.tool_input(text)
    assert json.loads(to_json(given)) == given == opaque.tool_input(opaque.tool_arguments(given))
    return "invalid_arguments" not in given


@contextlib.contextmanager
def target(folder):
    save_tokenizer(folder)
    model = ServedModel(None, Tokenizer.load(folder))

    def check(data):
        kind, rest = data[0] % 3, data[1:]
        if kind == _ARGUMENTS:
            return check_arguments(rest.decode(errors="replace"))
        try:
            body = MessagesBody.parse(VARIATIONS.of(rest) if kind == _PAIRS else rest)
            request = body.request(lambda _: model)
            tools = ToolSet(request.tools, request.tool_choice)
            assert encode(request.prompts[0], model.tokenizer, tools.described)
        except SdcpError as error:
            response = errors.response(error, {"request_id": ""})
            assert response.status_code in (400, 413)
            assert 0 < len(json.loads(response.body)["error"]["message"]) <= 600
            return False
        return True

    yield check
