"""The log of a stored response, through a real cache daemon."""

import asyncio
import random
from pathlib import Path

import cbor2
import pytest

from sdcp._native import wire
from sdcp.api.responses import store
from sdcp.api.responses.head import Head
from sdcp.api.responses.history import History
from sdcp.api.responses.items import messages_of
from sdcp.api.responses.progress import Progress
from sdcp.api.responses.schema import CreateBody
from sdcp.api.responses.store import Document, StoredResponse, UnknownResponse
from sdcp.cache.base import Append, Unavailable
from sdcp.protocol import log
from sdcp.router.request import NotReady
from tests.support.responses import check_stream, events_of, gist

SCOPE = bytes(16)
FIXTURE = Path(__file__).parents[2] / "fixtures/stored-response-v1.cbor"  # never written again


@pytest.fixture
async def cache(rig):
    return (await rig.router()).host.cache


def noise(seed):
    return Document.of({"text": random.Random(seed).randbytes(4000).hex()})


async def test_of_two_ends_in_many_parts_one_stands_whole(cache, monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 1000)
    first, second = (StoredResponse(cache, SCOPE, "resp_a") for _ in range(2))
    await first.create({"head": noise(0)})
    await second.read()
    await asyncio.gather(first.write({"end": noise(1)}), second.write({"end": noise(2)}))
    third = await StoredResponse(cache, SCOPE, "resp_a").read()
    assert first.documents == second.documents == third.documents
    assert third.documents["end"] in (noise(1), noise(2))


@pytest.mark.parametrize("arrives", [False, True])
async def test_a_write_in_doubt_is_finished_and_a_torn_one_is_not_seen(cache, monkeypatch, arrives):
    monkeypatch.setattr(store, "PART_BYTES", 1000)
    append, calls = cache.append, []

    async def doubtful(appends):
        calls.append(appends)
        if len(calls) != 3:
            return await append(appends)
        await append(appends * arrives)
        with pytest.raises(UnknownResponse):
            await StoredResponse(cache, SCOPE, "resp_a").read()
        return [Unavailable("an injected fault")]

    monkeypatch.setattr(cache, "append", doubtful)
    await StoredResponse(cache, SCOPE, "resp_a").create({"head": noise(0)})
    assert (await StoredResponse(cache, SCOPE, "resp_a").read()).documents == {"head": noise(0)}


async def lay(cache, ref, records):
    etag = await cache.create_log(ref)
    for record in records:
        [etag] = await cache.append([Append(ref, wire.encode(record), etag)])


async def test_format_1_is_retrieved_streamed_and_continued(cache):
    fixture = cbor2.loads(FIXTURE.read_bytes())
    await lay(cache, f"{cache.uri}/{fixture['path']}", log.parse(fixture["log"]))
    stored = await StoredResponse(cache, SCOPE, fixture["id"]).read()
    head = Head.decode(stored.documents["head"].load())
    assert head.request().params.stop == ["zz"] and [*head.reading.tools] == ["weather"]
    progress, sent = Progress.ended(head.response, stored.documents["end"].load()), []

    async def send(message):
        sent.append(message.get("body", b""))

    await progress.stream(send)
    assert b"".join(sent).decode() == fixture["events"]
    assert gist(check_stream(events_of(fixture["events"])))[1:] == [
        ("message", "Looking."),
        ("function_call", '{"city": "Oslo"}'),
    ]

    async def find(_):
        return stored

    history = await History.read(CreateBody(previous_response_id=stored.id), find)
    assert [each.content for each in messages_of(None, history.items())] == ["Rain?", "Looking."]


async def test_a_later_format_is_refused_by_its_number(cache):
    stored = StoredResponse(cache, SCOPE, "resp_a")
    await lay(cache, stored._ref, [{"epoch": 2, "x_owner": cbor2.dumps({"format": 2})}])
    with pytest.raises(NotReady, match="format 2"):
        await stored.read()
