"""Requests to the public API, served by a real router, verifier and cache on the toy model.

The first byte picks the route; its upper half picks one of `TOKEN_ROUTES`. The rest is the body, or
pairs of bytes that each put one of `VALUES` under one of `KEYS` in a sound body, or the
Last-Event-ID with which to resume a stream.
"""

import contextlib
import json
import zlib

from sdcp.api.openai import errors
from sdcp.api.openai.schema import ChatBody, TextBody
from sdcp.api.parameters import Control
from sdcp.errors import SdcpError
from tests.fuzz.serving import check_refusal, exchange, toy_application

TURN = {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "a"}
ROUTES = [
    ("/v1/completions", {"prompt": "Hi", "max_tokens": 2}),
    ("/v1/chat/completions", {"messages": [TURN], "max_tokens": 2}),
    ("/sdcp/requests/none/sampling", {"temperature": 1}),
]
TOKEN_ROUTES = [
    ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
    ("/tokenize", {"messages": [TURN]}),
    ("/tokenize", {"content": "Hé", "with_pieces": True}),
    ("/detokenize", {"tokens": [72, 256]}),
    ("/apply-template", {"messages": [TURN]}),
    *((f"{path}/render", body) for path, body in ROUTES[:2]),
]
KEYS = [
    *((key,) for key in sorted({*TextBody.model_fields, *ChatBody.model_fields, "tools", "user"})),
    *(("sdcp", key) for key in Control.model_fields),
    *(("logit_bias", key) for key in ("5", "258", "259", "-1", "x", "9" * 30)),
    *(("stream_options", key) for key in ("include_usage", "continuous_usage_stats")),
    *(("structured_outputs", key) for key in ("json", "choice", "regex", "grammar", "json_object")),
    ("prediction", "content"),
    ("tokens",),
    ("content",),
]
_SCALARS = [
    *(None, True, False, -1, 0, 1, 2, 20, 64, 192, 258, 259, 2**32, 2**63, 2**64, 10**400),
    *(0.0001, 0.5, -100.0, 1e308, float("nan"), float("inf")),
    *("", "toy", "none", "coupled", "fail", "é\0", "\ud800", "<|end|>", "x" * 70),
]
VALUES = [*_SCALARS, *([each] for each in _SCALARS), [], {}, [[]], [[1], "a"], [TURN], [{}]]
VALUES += [[TURN | {key: each}] for key in TURN for each in ("", "\ud800", "system", [], None)]
VALUES += [2.0, 'root ::= "a"+', "start: /a/", '{"type": "null"}', "(", "\\"]
_HISTORY = ("content", "refusal", "reasoning_details", "thinking_blocks", "function_call")
VALUES += [
    [TURN, {"role": role, key: each}]
    for role in ("assistant", "function")
    for key in _HISTORY
    for each in (None, "<think>", [{"type": "refusal", "text": 1}], {"name": "f"})
]
_PAIRS = 4
_RESUME = 3
_BODIES = {ROUTES[0][0]: TextBody, ROUTES[1][0]: ChatBody}
_RESUMABLE = {"prompt": "Hi", "max_tokens": 3, "n": 2, "ignore_eos": True, "stream": True}
_RESUMABLE |= {"stream_options": {"include_usage": True}, "sdcp": {"resumable": True}}


def seeds():
    for route, (_, body) in enumerate(ROUTES):
        extras = [{}, {"stream": True, "stream_options": {"include_usage": True}, "stop": ["a"]}]
        extras += [{"logit_bias": {"5": 1.5}, "seed": 1, "n": 2, "sdcp": {"tokens": True}}]
        extras += [{"bad_words": ["ab"], "allowed_token_ids": [97, 98, 256], "min_tokens": 1}]
        extras += [{"min_p": 0.1, "repetition_penalty": 1.2}]
        extras += [{"echo": True, "logprobs": 1, "max_tokens": 0}, {"prompt_logprobs": 1}]
        extras += [{"logprobs": True, "skip_special_tokens": False, "return_token_ids": True}]
        extras += [{"continue_final_message": True, "truncate_prompt_tokens": 5}]
        extras += [{"grammar": 'root ::= "a" [b-c]*'}, {"structured_outputs": {"regex": "a|b"}}]
        extras += [{"prediction": {"type": "content", "content": "Hi"}, "cache_salt": "a"}]
        for extra in extras:
            yield bytes([route]) + json.dumps(body | extra).encode()
        for key in range(len(KEYS)):
            yield bytes([_PAIRS + route, key, 5])
    for route, (_, body) in enumerate(TOKEN_ROUTES, 1):
        yield bytes([route << 4]) + json.dumps(body).encode()
        yield bytes([route << 4 | _PAIRS, KEYS.index(("model",)), VALUES.index("toy")])
    for event_id in (b"", b"end", b"03.00", b"0.-", b"f.2", b"3.4", b"1", b"x"):
        yield bytes([_RESUME]) + event_id


def body_of(data):
    path, body = ROUTES[data[0] % _PAIRS % len(ROUTES)]
    if 1 <= data[0] >> 4 <= len(TOKEN_ROUTES):
        path, body = TOKEN_ROUTES[(data[0] >> 4) - 1]
    if not data[0] & _PAIRS:
        return path, data[1:]
    body = dict(body)
    for key, value in zip(data[1::2], data[2::2], strict=False):
        first, *inner = KEYS[key % len(KEYS)]
        value = VALUES[value % len(VALUES)]
        others = body[first] if isinstance(body.get(first), dict) else {}
        body[first] = others | {inner[0]: value} if inner else value
    return path, json.dumps(body).encode()


@contextlib.contextmanager
def target(folder):
    with toy_application(folder, context=64) as (run, app, preparer):

        def check(data):
            if data[0] == _RESUME:
                return run(check_resume(app, data[1:]))
            path, body = body_of(data)
            # Serving costs a hundred times more than reading, so most raw bodies are only read.
            if path in _BODIES and not data[0] & _PAIRS and zlib.crc32(data) % 16:
                return run(check_reading(preparer, _BODIES[path], body))
            return run(check_request(app, path, body))

        yield check


async def call(app, method, path, body=b"", headers=()):
    """The documents of the answer, or None for a client's error. Nothing else is allowed."""
    status, answer = await exchange(app, method, path, body, headers)
    if status != 200:
        return check_refusal(status, answer)
    if b"forbids every token that could continue" in answer:  # a stream's bans met a dead end
        return None
    texts = [answer]
    if not answer.startswith((b"{", b"[")):
        *texts, last = [line[6:] for line in answer.splitlines() if line.startswith(b"data: ")]
        assert last == b"[DONE]"
    documents = [json.loads(text) for text in texts]
    assert all("error" not in document for document in documents), answer
    return documents


def choices_in(documents):
    return [choice for document in documents for choice in document["choices"]]


async def check_reading(preparer, kind, body):
    try:
        prepared = await preparer.prepare(lambda: kind.parse(body).request(), len(body))
    except SdcpError as error:
        response = errors.response(error)
        check_refusal(response.status_code, response.body)
        return False
    assert all(0 < len(prompt) < 64 for prompt in prepared.prompts)
    return True


async def check_request(app, path, body):
    if (documents := await call(app, "POST", path, body)) is None:
        return False
    if path in dict(TOKEN_ROUTES):
        return True
    ended = sorted(choice["index"] for choice in choices_in(documents) if choice["finish_reason"])
    assert ended == [*range(len(ended))] != []
    return True


async def check_resume(app, event_id):
    """Whatever the id, the usage is that of the whole response and no choice ends twice."""
    whole = await call(app, "POST", ROUTES[0][0], json.dumps(_RESUMABLE).encode())
    path = f"/sdcp/requests/{whole[0]['id']}/stream"
    if (rest := await call(app, "GET", path, headers=[(b"last-event-id", event_id)])) is None:
        return False
    ended = [choice["index"] for choice in choices_in(rest) if choice["finish_reason"]]
    assert len(ended) == len(set(ended))
    assert not rest or rest[-1]["usage"]["total_tokens"] == whole[-1]["usage"]["total_tokens"]
    return True
