"""The public API as an ASGI application, in front of a real cluster on the toy model."""

import asyncio
import contextlib
import json

from sdcp.api.http.access import Refusals
from sdcp.api.options import ApiOptions
from sdcp.api.server import application
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.jobs import Jobs
from sdcp.frontend.prepare import Preparer
from sdcp.models import Tokenizer
from tests.support.rig import Rig
from tests.support.tiny_tokenizer import TOKENIZER_SIZE, save_tokenizer
from tests.support.toy import ToyScorer


@contextlib.contextmanager
def toy_application(folder, context):
    """Yields a function that runs a coroutine, the application, and its preparer."""
    save_tokenizer(folder)
    stack, scorer = contextlib.AsyncExitStack(), ToyScorer(vocab=TOKENIZER_SIZE, context=context)

    async def start():
        rig = await stack.enter_async_context(Rig(folder))
        router = (await rig.router()).role
        # The loop stands still between inputs, and the verifier must not seem dead for it.
        await rig.verifier(scorer, ttl_ms=3_600_000)
        model = ServedModel(rig.target, Tokenizer.load(folder))
        preparer = Preparer(router, [model], max_choices=2)
        stack.callback(preparer.close)
        stack.push_async_callback((jobs := Jobs(preparer)).drain)
        return rig, preparer, application(jobs, ApiOptions(), True, Refusals(router.metrics))

    with asyncio.Runner() as runner:

        def run(work):
            for history in (scorer.passes, *(node.traffic for node in rig.nodes)):
                history.clear()
            return runner.run(work)

        try:
            rig, preparer, app = runner.run(start())
            yield run, app, preparer
        finally:
            runner.run(stack.aclose())


async def exchange(app, method, path, body=b"", headers=(), query=b""):
    """The status and the body of the answer."""
    inbox, sent = asyncio.Queue(), []
    inbox.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": method, "path": path, "query_string": query}
    scope["headers"] = [(b"content-type", b"application/json"), *headers]
    await app(scope, inbox.get, send)
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def check_refusal(status, answer):
    assert status in (400, 404), answer
    assert 0 < len(json.loads(answer)["error"]["message"]) <= 600
