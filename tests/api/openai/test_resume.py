"""A stream that is cut anywhere goes on at another router, with nothing lost or repeated."""

import asyncio
import contextlib
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import pytest_asyncio

import sdcp
from sdcp.api.http import sse as events
from sdcp.frontend import completion
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.jobs import ShuttingDown
from sdcp.models import Tokenizer, describe
from tests.api.serving import Cluster, likeness, scorer_of, serve
from tests.support.rig import Rig
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEYS = ("one", "two")
ONE, TWO = ({"authorization": f"Bearer {key}"} for key in KEYS)
COMMON = {"seed": 3, "n": 2, "ignore_eos": True, "stream_options": {"include_usage": True}}
TEXT = COMMON | {"prompt": ["Once", "Twice"], "max_tokens": 12, "logprobs": 1, "stop": "e"}
CHAT = COMMON | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30}
LONG = TEXT | {"prompt": "Once", "max_tokens": 300, "stop": None}
RESUMABLE = {"stream": True, "sdcp": {"resumable": True, "tokens": True}}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def clusters(tmp_path_factory):
    target = tiny_model(tmp_path_factory.mktemp("target"), context=1024)
    draft = likeness(target, tmp_path_factory.mktemp("draft") / "model")
    with tempfile.TemporaryDirectory() as folder:
        async with Rig(Path(folder), card=describe(target)) as rig:
            routers = [(await rig.router()).role for _ in range(2)]
            verifier = await rig.verifier(scorer_of(target))
            await rig.drafter(scorer_of(draft), suffix=False)
            model = ServedModel(rig.target, Tokenizer.load(target))
            yield [Cluster(rig, router, verifier, model) for router in routers]


@pytest_asyncio.fixture(loop_scope="module")
async def apis(clusters):
    async with (
        serve(clusters[0], api_keys=KEYS, drain_s=0) as first,
        serve(clusters[1], api_keys=KEYS) as second,
    ):
        yield first, second
        await asyncio.gather(first.idle(), second.idle())


def parse(response):
    """(id, chunk) for each event."""
    *blocks, done, _ = [block for block in response.text.split("\n\n") if block != ":"]
    assert done == "data: [DONE]"
    lines = [block.split("\n") for block in blocks]
    return [(a.removeprefix("id: "), json.loads(b.removeprefix("data: "))) for a, b in lines]


def gist(chunks):
    """All that a client puts together, however the tokens were grouped."""
    whole = {"heads": {(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}}
    for chunk in chunks:
        if chunk["usage"]:
            whole.setdefault("usage", []).append(chunk["usage"]["total_tokens"])
        for choice in chunk["choices"]:
            parts = {
                "text": choice.get("text") or choice.get("delta", {}).get("content", ""),
                "role": choice.get("delta", {}).get("role", ""),
                "finish": choice["finish_reason"] or "",
                "ids": [token["id"] for token in choice.get("sdcp", {}).get("tokens", ())],
                **(choice["logprobs"] or {}),
            }
            for name, part in parts.items():
                whole.setdefault((choice["index"], name), []).extend(part)
    return whole


def resume(api, response_id, event_id, key=ONE):
    headers = key | {"last-event-id": event_id}
    return api.http.get(f"/sdcp/requests/{response_id}/stream", headers=headers)


@pytest.mark.parametrize(("path", "body"), [("completions", TEXT), ("chat/completions", CHAT)])
async def test_a_stream_resumes_after_any_of_its_events(apis, path, body):
    response = await apis[0].http.post(f"/v1/{path}", json=body | RESUMABLE, headers=ONE)
    sent = parse(response)
    chunks = [chunk for _, chunk in sent]
    for cut, event_id in enumerate(["", *(event_id for event_id, _ in sent)]):
        rest = parse(await resume(apis[cut % 2], response.headers["x-request-id"], event_id))
        assert gist(chunks[:cut] + [chunk for _, chunk in rest]) == gist(chunks)


async def test_a_long_response_is_replayed_in_slices(apis, monkeypatch):
    body = TEXT | RESUMABLE | {"prompt": "Once", "n": 1, "max_tokens": 24, "stop": None}
    sent = parse(await apis[0].http.post("/v1/completions", json=body, headers=ONE))
    chunks, cut = [chunk for _, chunk in sent], len(sent) // 2
    monkeypatch.setattr(completion, "_SLICE_TOKENS", 3)
    rest = [chunk for _, chunk in parse(await resume(apis[1], chunks[0]["id"], sent[cut - 1][0]))]
    assert gist(chunks[:cut] + rest) == gist(chunks)
    assert max(len(chunk["choices"][0]["sdcp"]["tokens"]) for chunk in rest[:-1]) == 3


async def test_an_annotation_in_a_schema_does_not_keep_a_response_from_resuming(apis):
    schema = {"const": 1, "default": json.loads("[" * 300 + "]" * 300), "\ud800": 1}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    body = CHAT | RESUMABLE | {"response_format": form, "ignore_eos": False}
    headers = ONE | {"content-type": "application/json"}
    first = await apis[0].http.post(
        "/v1/chat/completions", content=json.dumps(body), headers=headers
    )
    again = await resume(apis[1], first.headers["x-request-id"], "")
    assert gist([chunk for _, chunk in parse(again)])[0, "text"] == ["1"]


async def test_an_error_event_does_not_vouch_for_an_event_that_was_never_sent():
    sent = []

    async def send(message):
        await asyncio.sleep(0)  # as for a client that reads slowly
        sent.append(message.get("body", b""))

    async def run(relay, _arrived_at):
        delta = completion.Delta("a", [1], ["a"], None, None, None)
        await relay(0, delta, [])
        lost = asyncio.create_task(relay(0, delta, []))
        await asyncio.sleep(0)
        lost.cancel()
        raise ShuttingDown

    job = SimpleNamespace(completions=[None], run=run)
    encoder = SimpleNamespace(id="", encode=lambda *_: [{}], trailer=lambda _: events.frame({}))
    await events.EventStream(job, encoder, "0", True, send).run(0)
    assert [line for line in b"".join(sent).splitlines() if line.startswith(b"id")] == [b"id: 1"]


async def test_only_its_key_resumes_a_response_and_only_from_one_of_its_events(apis):
    http = apis[0].http
    response = await http.post("/v1/chat/completions", json=CHAT | RESUMABLE, headers=ONE)
    name = response.headers["x-request-id"]
    plain = await http.post("/v1/chat/completions", json=CHAT | {"stream": True}, headers=ONE)
    assert all(block.startswith("data: ") for block in plain.text.strip().split("\n\n"))
    for response_id, event_id, key, status, cause in (
        (name, "", TWO, 404, "no resumable response"),
        (name, "", {}, 401, "API key"),
        (plain.headers["x-request-id"], "", ONE, 404, "no resumable response"),
        ("nonsense", "", ONE, 404, "no resumable response"),
        (name, "seven", ONE, 400, "not the id of an event"),
        (name, "1.1.1", ONE, 400, "another response"),
        (name, "1.31", ONE, 400, "no token 31"),
    ):
        refusal = await resume(apis[1], response_id, event_id, key)
        assert (refusal.status_code, cause in refusal.text) == (status, True), refusal.text
    whole = await http.post(
        "/v1/completions", json=TEXT | RESUMABLE | {"stream": False}, headers=ONE
    )
    assert whole.json()["error"]["param"] == "sdcp.resumable"


@contextlib.asynccontextmanager
async def relay(api, after_bytes, fault):
    """A way to the API on which each connection breaks or freezes part of the way.

    Like some proxies, it gives each response an `x-request-id` of its own.
    """
    cuts = []

    async def pipe(reader, writer, room):
        with contextlib.suppress(OSError):
            while room and (data := await reader.read(min(room, 4096))):
                writer.write(data.replace(b"x-request-id: cmpl-", b"x-request-id: proxy"))
                room -= len(data)
        if not room:
            cuts.append(fault)
        if room or fault == "break":
            writer.close()

    async def connect(reader, writer):
        far = await asyncio.open_connection("127.0.0.1", int(api.server.url.rpartition(":")[2]))
        await asyncio.gather(pipe(reader, far[1], 1 << 30), pipe(far[0], writer, after_bytes))
        writer.close()

    async with await asyncio.start_server(connect, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", cuts


async def undisturbed(api):
    async with sdcp.AsyncClient(api.server.url, "one") as client:
        return {**gist([chunk async for chunk in client.complete(**LONG)]), "heads": 1}


def seen(chunks):
    whole = gist(chunks)
    return {**whole, "heads": len(whole["heads"])}


async def test_the_client_goes_on_through_broken_connections(apis):
    async with (
        relay(apis[0], 3000, "break") as (first, cuts),
        relay(apis[1], 60_000, "break") as (second, _),
        sdcp.AsyncClient([first, second], "one") as client,
    ):
        chunks = [chunk async for chunk in client.complete(**LONG)]
    assert cuts and seen(chunks) == await undisturbed(apis[1])


async def test_the_client_leaves_a_silent_router_but_not_a_slow_one(apis, monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_S", 0.05)
    async with relay(apis[0], 3000, "freeze") as (first, cuts):
        with sdcp.Client([first, f"{apis[1].server.url}/v1"], "one", silence_s=1.5) as client:
            chunks = await asyncio.to_thread(list, client.complete(**LONG))
    assert cuts and seen(chunks) == await undisturbed(apis[1])
    slow = await apis[1].http.post("/v1/completions", json=LONG | RESUMABLE, headers=ONE)
    assert "\n\n:\n\n" in slow.text


async def test_the_client_moves_on_from_a_router_that_drains(apis):
    chunks = []
    async with sdcp.AsyncClient([api.server.url for api in apis], "one") as client:
        async for chunk in client.complete(**LONG):
            chunks.append(chunk)
            if len(chunks) == 3:
                await apis[0].server.close()
    assert apis[1].cluster.router.incidents.recent[-1].kind == "adopted"
    assert seen(chunks) == await undisturbed(apis[1])


async def test_the_client_names_what_went_wrong(apis):
    await apis[0].server.close()
    for url, key, body, cause in (
        (apis[1].server.url, "three", LONG, "the API key is wrong"),
        (apis[1].server.url, "one", LONG | {"top_p": 2}, "top_p needs a number"),
        (apis[1].server.url, "one", LONG | {"model": "other"}, "does not exist"),
        (apis[0].server.url, "one", LONG, "no router answered in 0.1 s"),
    ):
        async with sdcp.AsyncClient(url, key, patience_s=0.1) as client:
            with pytest.raises(sdcp.SdcpError, match=cause):
                await anext(client.complete(**body))
    with pytest.raises(sdcp.SdcpError, match="URLs"):
        sdcp.Client("localhost:8000")
