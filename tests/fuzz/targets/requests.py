"""Requests to the public API, served by a real router, verifier and cache on the toy model.

The first byte picks the route. The rest is the body, or pairs of bytes that each put one of
`VALUES` under one of `KEYS` in a sound body.
"""

import asyncio
import contextlib
import json

from sdcp.api.app import App
from sdcp.api.completion import ServedModel
from sdcp.api.options import ApiOptions
from sdcp.api.schema import ChatBody, Control, TextBody
from sdcp.models import Tokenizer
from tests.support.rig import Rig
from tests.support.tiny_tokenizer import TOKENIZER_SIZE, save_tokenizer
from tests.support.toy import ToyScorer

TURN = {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "a"}
ROUTES = [
    ("/v1/completions", {"prompt": "Hi", "max_tokens": 2}),
    ("/v1/chat/completions", {"messages": [TURN], "max_tokens": 2}),
    ("/sdcp/requests/none/sampling", {"temperature": 1}),
]
KEYS = [
    *((key,) for key in sorted({*TextBody.model_fields, *ChatBody.model_fields, "tools", "user"})),
    *(("sdcp", key) for key in Control.model_fields),
    *(("logit_bias", key) for key in ("5", "258", "259", "-1", "x", "9" * 30)),
    ("stream_options", "include_usage"),
]
_SCALARS = [
    *(None, True, False, -1, 0, 1, 2, 20, 64, 192, 258, 259, 2**32, 2**63, 2**64, 10**400),
    *(0.0001, 0.5, -100.0, 1e308, float("nan"), float("inf")),
    *("", "toy", "none", "coupled", "fail", "é\0", "\ud800", "<|end|>", "x" * 70),
]
VALUES = [*_SCALARS, *([each] for each in _SCALARS), [], {}, [[]], [[1], "a"], [TURN], [{}]]
VALUES += [[TURN | {key: each}] for key in TURN for each in ("", "\ud800", "system", [], None)]
_PAIRS = 4


def seeds():
    for route, (_, body) in enumerate(ROUTES):
        extras = [{}, {"stream": True, "stream_options": {"include_usage": True}, "stop": ["a"]}]
        extras += [{"logit_bias": {"5": 1.5}, "seed": 1, "n": 2, "sdcp": {"tokens": True}}]
        for extra in extras:
            yield bytes([route]) + json.dumps(body | extra).encode()
        for key in range(len(KEYS)):
            yield bytes([_PAIRS + route, key, 5])


def body_of(data):
    path, body = ROUTES[data[0] % _PAIRS % len(ROUTES)]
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
    save_tokenizer(folder)
    stack = contextlib.AsyncExitStack()

    async def start():
        rig = await stack.enter_async_context(Rig(folder))
        router = (await rig.router()).role
        scorer = ToyScorer(vocab=TOKENIZER_SIZE, context=64)
        # The loop stands still between inputs, and the verifier must not seem dead for it.
        await rig.verifier(scorer, ttl_ms=3_600_000)
        model = ServedModel(rig.target, Tokenizer.load(folder))
        app = App(router, [model], ApiOptions(max_choices=2))
        stack.callback(app.close)
        return rig, scorer, app.asgi(loopback=True)

    with asyncio.Runner() as runner:

        def check(data):
            for history in (scorer.passes, *(node.traffic for node in rig.nodes)):
                history.clear()
            return runner.run(check_request(app, *body_of(data)))

        try:
            rig, scorer, app = runner.run(start())
            yield check
        finally:
            runner.run(stack.aclose())


async def check_request(app, path, body):
    """The answer is a completion, or a client's error in OpenAI's shape, and never a failure."""
    inbox, sent = asyncio.Queue(), []
    inbox.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    await app(scope | {"headers": [(b"content-type", b"application/json")]}, inbox.get, send)
    status, answer = sent[0]["status"], b"".join(message["body"] for message in sent[1:])
    if status != 200:
        assert status in (400, 404), answer
        assert 0 < len(json.loads(answer)["error"]["message"]) <= 600
        return False
    documents = [answer]
    if answer.startswith(b"{") is bool(json.loads(body).get("stream")):
        raise AssertionError("the answer does not have the form that was asked for")
    if not answer.startswith(b"{"):
        *documents, last = [line[6:] for line in answer.splitlines() if line.startswith(b"data: ")]
        assert last == b"[DONE]"
    documents = [json.loads(document) for document in documents]
    assert all("error" not in document for document in documents), answer
    choices = [choice for document in documents for choice in document["choices"]]
    ended = sorted(choice["index"] for choice in choices if choice["finish_reason"])
    assert ended in ([0], [0, 1])
    return True
