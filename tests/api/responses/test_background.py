"""Background and stored responses at two routers, on the toy model."""

import asyncio
import contextlib

import openai
import pytest

from sdcp.api.responses import store
from sdcp.cache.base import Full, Missing
from sdcp.frontend.completion import ServedModel
from sdcp.models import Tokenizer
from tests.api.serving import Cluster, serve
from tests.support.cache import until
from tests.support.responses import check_stream, events_of, gist, valid
from tests.support.tiny_tokenizer import TOKENIZER_SIZE, save_tokenizer
from tests.support.toy import ToyScorer

KEYS = ("one", "two")
REQUEST = {"input": "Hi", "seed": 5, "ignore_eos": True, "max_output_tokens": 60}
LONG = REQUEST | {"max_output_tokens": 4000, "background": True}


@pytest.fixture
async def apis(rig, scorer, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RENEW_S", 0.02)
    save_tokenizer(tmp_path)
    routers = [(await rig.router()).role for _ in range(2)]
    verifier = await rig.verifier(scorer)
    await rig.drafter(ToyScorer(vocab=TOKENIZER_SIZE, noise=0.5), suffix=False)
    model = ServedModel(rig.target, Tokenizer.load(tmp_path))
    async with contextlib.AsyncExitStack() as stack:
        clusters = (Cluster(rig, router, verifier, model) for router in routers)
        servers = (serve(cluster, api_keys=KEYS, drain_s=0) for cluster in clusters)
        both = [await stack.enter_async_context(server) for server in servers]
        for api in both:
            api.http.headers["x-api-key"] = KEYS[0]
        yield both


async def create(api, body):
    return (await api.http.post("/v1/responses", json=body)).raise_for_status().json()


async def stream(api, response, **query):
    reply = await api.http.get(f"/v1/responses/{response['id']}", params={"stream": True, **query})
    return events_of(reply.raise_for_status().text)


async def get(api, response):
    return (await api.http.get(f"/v1/responses/{response['id']}")).raise_for_status().json()


async def under_way(api, body=LONG):
    response = await create(api, body)
    [generation] = api.cluster.router.generations.values()
    await until(lambda: generation.session.committed > 5)
    return response


async def test_a_finished_stream_is_sent_again_from_any_event_at_any_router(apis):
    body = REQUEST | {"background": True, "stream": True, "top_logprobs": 1, "stop": "\0\0"}
    events = events_of((await apis[0].http.post("/v1/responses", json=body)).text)
    last = check_stream(events)
    assert [event["response"]["status"] for event in events[:3]] == [
        *("queued", "queued", "in_progress")
    ]
    assert gist(last) == gist(await create(apis[1], REQUEST))
    assert await get(apis[1], last) == last and await stream(apis[0], last) == events
    for after in (0, 4, 20, len(events) - 2, len(events) - 1):
        assert await stream(apis[1], last, starting_after=after) == events[after + 1 :]
    [error] = await stream(apis[1], last, starting_after=len(events))
    assert error["param"] == "starting_after"


@pytest.mark.parametrize("extra", [{}, {"top_logprobs": 1, "stop": ["a\0", "bc"]}])
async def test_the_client_resumes_where_a_closing_router_left_off(apis, scorer, extra):
    body = REQUEST | extra | {"background": True}
    undisturbed = await stream(apis[0], await create(apis[0], body))
    scorer.delay_s, events = 0.005, []
    own = {"input": body.pop("input"), "stream": True, "extra_body": body}
    with pytest.raises(openai.APIError, match="shutting down"):
        async for event in await apis[0].client.responses.create(**own):
            events.append(event.to_dict())
            if len(events) == 8:
                closing = asyncio.create_task(apis[0].server.close())
    await closing
    scorer.delay_s = 0
    rest = await apis[1].client.responses.retrieve(
        events[0]["response"]["id"], stream=True, starting_after=events[-1]["sequence_number"]
    )
    assert len(events) < len(undisturbed) - 10
    events += [event.to_dict() async for event in rest]
    assert check_stream(events)["usage"]["output_tokens"] == 60
    assert [(e.get("delta"), e.get("logprobs")) for e in events] == [
        (e.get("delta"), e.get("logprobs")) for e in undisturbed
    ]


async def test_polling_takes_a_response_over_only_from_a_dead_router(apis, scorer, monkeypatch):
    scorer.delay_s = 0.005
    response = await under_way(apis[0], LONG | {"max_output_tokens": 300})
    assert valid(response).status == "queued"
    assert valid(await get(apis[1], response)).status == "in_progress"
    assert not apis[1].cluster.router.generations
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        await apis[1].client.responses.create(input="And?", previous_response_id=response["id"])

    await apis[0].server.close()
    scorer.delay_s = 0
    monkeypatch.setattr(store, "LEASE_S", 0)
    while (last := await get(apis[1], response))["status"] == "in_progress":
        await asyncio.sleep(0.01)
    assert gist(last) == gist(await create(apis[1], REQUEST | {"max_output_tokens": 300}))


@pytest.mark.parametrize("at", [0, 1])
async def test_cancelling_at_any_router_keeps_the_output_so_far(apis, scorer, at):
    scorer.delay_s = 0.005
    response = await under_way(apis[0])
    cancelled = await apis[at].client.responses.cancel(response["id"])
    assert cancelled.status == "cancelled" and 5 < cancelled.usage.output_tokens < 1000
    await asyncio.gather(*(api.idle() for api in apis))
    for api in apis:
        assert await api.client.responses.cancel(response["id"]) == cancelled
        assert check_stream(await stream(api, response)) == cancelled.to_dict()


@pytest.mark.parametrize("at", [0, 1])
async def test_deleting_at_any_router_stops_it_and_removes_its_logs(apis, scorer, at):
    scorer.delay_s = 0.005
    response = await under_way(apis[0])
    [generation] = apis[0].cluster.router.generations.values()
    await apis[at].client.responses.delete(response["id"])
    await apis[0].idle()
    await apis[0].server._jobs.drain()
    assert generation.session.committed < 1000
    with pytest.raises(openai.NotFoundError):
        await apis[0].client.responses.retrieve(response["id"])
    for ref in (generation.session.log_ref, generation._owner_log.ref):
        with pytest.raises(Missing):
            await generation.host.cache.read_log(ref)


async def test_another_key_and_another_api_find_nothing(apis):
    response = await create(apis[0], REQUEST | {"background": True})
    await stream(apis[0], response)
    other, session = apis[1].client.with_options(api_key=KEYS[1]).responses, response["id"][5:]
    for call in (other.retrieve, other.cancel, other.delete):
        with pytest.raises(openai.NotFoundError):
            await call(response["id"])
    with pytest.raises(openai.BadRequestError, match="no response of yours"):
        await other.create(input="And?", previous_response_id=response["id"])
    for prefix in ("chatcmpl-", "msg_"):
        assert (
            await apis[1].http.get(f"/sdcp/requests/{prefix}{session}/stream")
        ).status_code == 404
    assert (await get(apis[1], response))["status"] == "incomplete"


async def test_a_response_whose_session_has_expired_fails(apis, scorer):
    scorer.delay_s = 0.005
    response = await under_way(apis[0])
    await apis[0].server.close()
    scope = apis[0].server._jobs.tenants.find(KEYS[0]).scope
    await apis[0].cluster.router.forget(response["id"][5:], scope, at_once=True)
    last = check_stream(await stream(apis[1], response))
    assert last["status"] == "failed" and "expired" in last["error"]["message"]
    [event] = await stream(apis[1], response, starting_after=8)
    assert (event["sequence_number"], event["response"]) == (9, last)


async def test_cancelling_at_two_routers_at_once_gives_one_end(apis, scorer):
    scorer.delay_s = 0.005
    response = await under_way(apis[0])
    first, second = await asyncio.gather(*(a.client.responses.cancel(response["id"]) for a in apis))
    assert first == second and first.status == "cancelled"


async def test_an_end_that_cannot_be_stored_is_sent_and_stored_later(apis, monkeypatch):
    async def append(log, name, document):
        if name == "end":
            raise Full("an injected fault")
        await whole(log, name, document)

    whole = store.StoredResponse._append_document
    with monkeypatch.context() as patch:
        patch.setattr(store.StoredResponse, "_append_document", append)
        body = REQUEST | {"background": True, "stream": True}
        sent = check_stream(events_of((await apis[0].http.post("/v1/responses", json=body)).text))
    assert (await get(apis[1], sent))["status"] == "in_progress"
    assert gist(check_stream(await stream(apis[1], sent))) == gist(sent)
    assert (await get(apis[1], sent))["status"] == sent["status"] == "incomplete"


@pytest.mark.parametrize("background", [False, True])
async def test_a_failed_session_is_a_failed_response(apis, scorer, background):
    scorer.delay_s = 0.005
    router, body = apis[0].cluster.router, LONG | {"background": background, "stream": True}
    posting = asyncio.create_task(apis[0].http.post("/v1/responses", json=body))
    await until(lambda: any(each.session.committed > 5 for each in router.generations.values()))
    [generation] = router.generations.values()
    generation.perform(generation.session.on_failed("an injected fault"))
    events = events_of((await posting).text)
    assert events[-1]["type"] == "response.failed" and gist(check_stream(events))[0][1]
    assert (await get(apis[1], events[0]["response"]))["error"]["message"] == "an injected fault"


async def test_a_full_store_costs_no_answer(apis, monkeypatch):
    async def full(*_):
        raise Full("an injected fault")

    monkeypatch.setattr(store.StoredResponse, "_append", full)
    response = await create(apis[0], REQUEST)
    assert response["store"] is False and response["usage"]["output_tokens"] == 60
    refusal = await apis[0].http.post("/v1/responses", json=LONG)
    assert refusal.status_code == 503 and "an injected fault" in refusal.text
    await apis[0].idle()


async def test_sampling_is_changed_by_the_responses_id(apis, scorer):
    scorer.delay_s = 0.005
    response = await under_way(apis[0])
    url = f"/sdcp/requests/{response['id']}/sampling"
    assert (await apis[0].http.post(url, json={"temperature": 0.5})).json()["choices"][0][
        "from_round"
    ]
