"""Responses at routers on two hosts, which share nothing but three real members of etcd."""

import asyncio
import contextlib
import random

import openai
import pytest

from sdcp.api.responses.store import Document, StoredResponse
from sdcp.frontend.completion import ServedModel
from sdcp.models import Tokenizer
from tests.api.serving import Cluster, serve
from tests.support import servers
from tests.support.hosts import add_daemon
from tests.support.responses import check_stream, gist
from tests.support.tiny_tokenizer import save_tokenizer

pytestmark = pytest.mark.full

SAMPLING = {"seed": 5, "ignore_eos": True, "max_output_tokens": 200}


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with servers.Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
async def hosts(rig, etcd, scorer, tmp_path):
    """Two pairs of a daemon and its router's API. The verifier is on the second's host."""
    options, nodes = etcd.fresh_options() | {"etcd_any_uri": True}, []
    for name in ("first", "second"):
        nodes.append((await add_daemon(rig, name, **options), (await rig.router()).role))
    verifier = await rig.verifier(scorer)
    save_tokenizer(tmp_path)
    model = ServedModel(rig.target, Tokenizer.load(tmp_path))
    async with contextlib.AsyncExitStack() as stack:
        started = []
        for daemon, router in nodes:
            server = serve(Cluster(rig, router, verifier, model), drain_s=0)
            started.append((daemon, await stack.enter_async_context(server)))
        yield started


async def test_a_stored_response_outlives_the_host_that_wrote_it(hosts):
    (daemon, first), (_, second) = hosts
    stored = await first.client.responses.create(input="Hi", extra_body=SAMPLING)
    again = {"input": "And?", "previous_response_id": stored.id, "extra_body": SAMPLING}
    expected = await first.client.responses.create(**again)
    await first.server.close()
    await daemon.kill()

    assert await second.client.responses.retrieve(stored.id) == stored
    continued = await second.client.responses.create(**again)
    assert gist(continued.to_dict()) == gist(expected.to_dict())
    await second.client.responses.delete(stored.id)
    with pytest.raises(openai.NotFoundError):
        await second.client.responses.retrieve(stored.id)


async def test_a_background_response_is_resumed_on_another_host(hosts, scorer):
    (daemon, first), (_, second) = hosts
    expected = await second.client.responses.create(input="Hi", extra_body=SAMPLING)
    scorer.delay_s, events = 0.01, []
    request = {"input": "Hi", "background": True, "stream": True, "extra_body": SAMPLING}
    with pytest.raises(openai.APIError, match="shutting down"):
        async for event in await first.client.responses.create(**request):
            events.append(event.to_dict())
            if len(events) == 8:
                closing = asyncio.create_task(first.server.close())
    await closing
    await daemon.kill()

    scorer.delay_s = 0
    rest = await second.client.responses.retrieve(
        events[0]["response"]["id"], stream=True, starting_after=events[-1]["sequence_number"]
    )
    events += [event.to_dict() async for event in rest]
    assert gist(check_stream(events)) == gist(expected.to_dict())


async def test_a_conversation_may_be_larger_than_a_request_to_etcd(hosts):
    first, second = (api.cluster.router.host.cache for _, api in hosts)
    documents = {"head": Document.of({"text": random.Random(0).randbytes(5 << 20).hex()})}
    await StoredResponse(first, bytes(16), "resp_a").create(documents)
    assert (await StoredResponse(second, bytes(16), "resp_a").read()).documents == documents
