"""The port itself: keys, TLS, limits, disconnects, shutdown and what operators read."""

import asyncio
import json
import logging
import signal
import socket
import ssl
import subprocess
import sys
import threading

import httpx
import openai
import pytest
import pytest_asyncio

from sdcp.api.options import ApiOptions
from sdcp.api.server import ApiServer
from sdcp.errors import SdcpError
from sdcp.transport.base import Response, TimedOut
from tests.api.serving import cluster_of, likeness, serve
from tests.support.cache import until
from tests.support.pki import Authority
from tests.support.tiny_models import assert_greedy, reference_logits, tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = list(b"Once upon a time")
ENDLESS = 30_000
MAX_SESSIONS = 6
SMALL = {"prompt": "a", "max_tokens": 2}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    target = tiny_model(folder / "target", context=32_768)
    draft = likeness(target, folder / "draft")
    async with cluster_of(target, draft, max_sessions=MAX_SESSIONS) as cluster:
        yield cluster


@pytest_asyncio.fixture(loop_scope="module")
async def api(cluster):
    async with serve(cluster) as api:
        yield api
        await api.idle()


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def test_all_but_health_and_the_page_need_a_key(cluster):
    async with serve(cluster, api_keys=("one", "two")) as api:
        for path in ("/v1/models", "/metrics", "/sdcp/status", "/nothing"):
            for headers in ({}, bearer("on"), bearer(""), {"authorization": "Basic one"}):
                headers = {name: value.strip() for name, value in headers.items()}
                response = await api.http.get(path, headers=headers)
                assert (response.status_code, response.headers["www-authenticate"]) == (
                    401,
                    "Bearer",
                )
        for headers in (bearer("one"), {"authorization": "bearer  two"}, {"x-api-key": "two"}):
            assert (await api.http.get("/sdcp/status", headers=headers)).status_code == 200
        for path in ("/health", "/", "/dashboard/main.js"):
            assert (await api.http.get(path)).status_code == 200
        assert len((await api.whole(PROMPT)).tokens) == 16
        with pytest.raises(openai.AuthenticationError):
            await api.client.with_options(api_key="three").models.list()


async def test_without_a_key_what_another_site_could_send_is_refused(cluster):
    async with serve(cluster, allowed_hosts=("llm.example",)) as api:
        for media_type in ("text/plain", "application/x-www-form-urlencoded", ""):
            headers = {"content-type": media_type}
            response = await api.http.post(
                "/v1/completions", content=json.dumps(SMALL), headers=headers
            )
            assert response.status_code == 415
        hosts = {"localhost:1": 200, "[::1]:80": 200, "LLM.example": 200, "other.example": 403}
        hosts |= {"localhost.other.example": 403, "127.0.0.1.other.example": 403, "[": 403}
        for host, status in hosts.items():
            response = await api.http.get("/sdcp/status", headers={"host": host})
            assert response.status_code == status, host
        preflight = await api.http.options("/v1/completions", headers={"origin": "null"})
        assert "access-control-allow-origin" not in preflight.headers


async def test_tls(cluster, tmp_path):
    authority = Authority(tmp_path)
    credentials = authority.credentials("router", "https://127.0.0.1")
    async with serve(cluster, tls_cert=credentials.cert, tls_key=credentials.key) as api:
        trust = ssl.create_default_context(cafile=authority.ca)
        async with httpx.AsyncClient(verify=trust, trust_env=False) as http:
            response = await http.post(f"{api.server.url}/v1/completions", json=SMALL)
        assert (response.url.scheme, response.status_code) == ("https", 200)
    other = authority.credentials("router")
    for key in (other.key, tmp_path / "missing.key"):
        options = ApiOptions(tls_cert=credentials.cert, tls_key=key)
        with socket.socket() as listen, pytest.raises(SdcpError, match=key.name):
            ApiServer(cluster.router, [cluster.model], options, listen)


@pytest.mark.parametrize(
    "options", [{"api_keys": "key"}, {"api_keys": ("",)}, {"api_keys": ("a b",)}, {"tls_key": "k"}]
)
async def test_options_that_would_leave_the_port_open_or_unusable_are_refused(options):
    with pytest.raises(SdcpError, match="key"):
        ApiOptions(**options)


async def test_bodies_are_bounded_in_size_and_time(cluster):
    async def parts(count):
        for _ in range(count):
            yield b" " * 600

    async with serve(cluster, max_body_bytes=1000, body_timeout_s=0.3) as api:
        headers = {"content-type": "application/json"}
        for content in (b" " * 1001, parts(2)):
            response = await api.http.post("/v1/completions", content=content, headers=headers)
            assert response.json()["error"]["code"] == "request_too_large"
        reader, writer = await send_head(api, 100)
        assert b" 408 " in await reader.readline()
        writer.close()


async def send_head(api, length):
    reader, writer = await asyncio.open_connection("127.0.0.1", api.http.base_url.port)
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % length
    )
    return reader, writer


async def test_a_huge_prompt_holds_up_no_other_request(api, monkeypatch):
    tokenizer = api.cluster.model.tokenizer
    encode, entered, release = tokenizer.encode, threading.Event(), threading.Event()

    lengths = []

    def slow_encode(text, *rest):
        lengths.append(len(text))
        if len(text) > 10_000:
            entered.set()
            assert release.wait(30)
        return encode(text, *rest)

    monkeypatch.setattr(tokenizer, "encode", slow_encode)
    huge = asyncio.create_task(api.whole("word " * 600_000))
    await until(entered.is_set)
    for prompt in ("short", "longer " * 400):
        assert len((await api.streamed(prompt)).tokens) == 16
    assert not huge.done()
    release.set()
    with pytest.raises(openai.BadRequestError, match="over 32768 tokens"):
        await huge
    assert sum(lengths) < 200_000, "most of the text should never be tokenized"


async def test_overload_is_a_429_and_admits_all_choices_or_none(api):
    async with await api.create(PROMPT, max_tokens=ENDLESS, n=MAX_SESSIONS - 1, stream=True):
        with pytest.raises(openai.RateLimitError) as refusal:
            await api.create(PROMPT, max_tokens=ENDLESS, n=2, stream=True)
        assert refusal.value.response.headers["retry-after"] == "1"
        await until(lambda: len(api.cluster.router.generations) == MAX_SESSIONS - 1)
        assert len((await api.whole(PROMPT)).tokens) == 16


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_stops_the_session(api, stream):
    before = await api.metrics()
    body = {"prompt": "a", "max_tokens": ENDLESS, "ignore_eos": True, "n": 2, "stream": stream}
    data = json.dumps(body).encode()
    _, writer = await send_head(api, len(data))
    writer.write(data)
    while (await api.metrics())("sdcp_time_to_first_token_seconds_count") < 2:
        await asyncio.sleep(0.01)
    writer.close()
    await api.idle()
    after = await api.metrics()
    assert after("sdcp_choices_total", outcome="cancelled") == 2
    assert after("sdcp_committed_tokens_total") - before("sdcp_committed_tokens_total") < ENDLESS
    assert after("sdcp_sessions") == after("sdcp_kv_blocks_used") == 0


async def test_a_stop_string_stops_the_session(api):
    before = await api.metrics()
    output = await api.whole(PROMPT, max_tokens=ENDLESS, stop="aaa", logit_bias={"97": 100})
    await api.idle()
    after = await api.metrics()
    assert (output.finish, after("sdcp_generation_tokens_total")) == ("stop", 3)
    assert after("sdcp_committed_tokens_total") - before("sdcp_committed_tokens_total") < ENDLESS


@pytest.mark.parametrize("rule", [2, 192])
async def test_only_its_own_key_changes_a_running_requests_sampling(cluster, rule):
    async with serve(cluster, api_keys=("mine", "theirs")) as api:
        request = {"temperature": 5, "seed": 1, "sdcp": {"rule": rule}}
        async with await api.create(PROMPT, max_tokens=ENDLESS, stream=True, **request) as stream:
            tokens = []
            while len(tokens) < 10:
                event = await anext(stream)
                tokens += event.choices[0].sdcp["tokens"]

            def update(key, **body):
                url = f"/sdcp/requests/{event.id}/sampling"
                return api.http.post(url, json=body, headers=bearer(key))

            assert (await update("theirs", temperature=0)).status_code == 404
            for bad in ({}, {"top_p": 7}, {"seed": 2}):
                assert (await update("mine", **bad)).status_code == 400
            [change] = (await update("mine", temperature=0)).json()["choices"]

            def round_starts():
                ends = [i + 1 for i, token in enumerate(tokens) if token["origin"] != "accepted"]
                return [0, *ends]

            while len(round_starts()) < change["from_round"] + 10:
                tokens += (await anext(stream)).choices[0].sdcp["tokens"]
        await api.idle()
        assert (await update("mine", temperature=1)).status_code == 404
    ids, cut = [token["id"] for token in tokens], round_starts()[change["from_round"] - 1]
    assert_greedy(api.model, PROMPT + ids[:cut], ids[cut:])
    likeliest = reference_logits(api.model, PROMPT + ids[: cut - 1])[-cut:].argmax(axis=1)
    assert ids[:cut] != likeliest.tolist()


async def test_a_greedy_request_cannot_be_warmed(api):
    async with await api.create(PROMPT, max_tokens=ENDLESS, stream=True) as stream:
        url = f"/sdcp/requests/{stream.response.headers['x-request-id']}/sampling"
        response = await api.http.post(url, json={"temperature": 1})
    assert response.status_code == 400
    assert "greedy rule" in response.json()["error"]["message"]


async def test_closing_ends_streams_with_an_error_and_touches_no_signal(cluster):
    handler = signal.getsignal(signal.SIGINT)
    async with serve(cluster, drain_s=0.1) as api:
        assert signal.getsignal(signal.SIGINT) is handler
        stream = await api.create(PROMPT, max_tokens=ENDLESS, stream=True)
        closing = asyncio.create_task(api.server.close())
        with pytest.raises(openai.APIError, match="shutting down"):
            async for _ in stream:
                pass
        await closing
        await api.idle()


async def test_metrics_cover_every_role(api):
    output = await api.whole(PROMPT, max_tokens=40)
    total = await api.metrics()
    assert total("sdcp_requests_total", role="router", model=api.model) == 1
    assert total("sdcp_prompt_tokens_total") == len(PROMPT)
    assert total("sdcp_generation_tokens_total") == 40
    accepted = total("sdcp_generation_tokens_total", origin="accepted")
    assert accepted == output.origins.count("accepted") > 0
    assert total("sdcp_time_to_first_token_seconds_count") == 1
    assert 0 < total("sdcp_inter_token_latency_seconds_count") < 40
    assert total("sdcp_spec_decode_num_drafts_total", role="verifier") > 0
    for instance in api.cluster.router.registry.instances.values():
        assert total("sdcp_kv_blocks", instance=instance.uri, role=instance.identity.role) > 0
    series = [(sample.name, *sorted(sample.labels.items())) for sample in total.samples]
    assert len(series) == len(set(series))


@pytest.mark.parametrize(
    ("page", "up"),
    [
        (None, 0),
        (b"\xff", 0),
        (b"sdcp_queue{", 0),
        (b'# TYPE sdcp_queue gauge\nsdcp_queue{role="verifier"} 77\nup 77\n', 1),
    ],
)
async def test_a_drafter_cannot_spoil_the_metrics(api, monkeypatch, page, up):
    client = api.cluster.router.host.client
    request = client.request

    async def faulty(method, url, *, role, **rest):
        if role != "drafter" or not url.endswith("/x-metrics"):
            return await request(method, url, role=role, **rest)
        if page is None:
            raise TimedOut(url)
        return Response(200, {}, page)

    monkeypatch.setattr(client, "request", faulty)
    total = await api.metrics()
    assert total("sdcp_scrape_up", role="drafter") == up
    assert total("sdcp_scrape_up", role="verifier") == 1
    assert total("sdcp_queue", role="drafter") == 77 * up
    assert total("sdcp_queue", role="verifier") == total("up") == 0


async def test_status_lists_instances_and_counters(api):
    output = await api.whole(PROMPT, max_tokens=40)
    status = (await api.http.get("/sdcp/status")).json()
    assert status["models"] == [{"name": api.model, "ready": True, "chat": True}]
    instances = [(each["role"], each["alive"]) for each in status["instances"]]
    assert instances == [("verifier", True), ("drafter", True)]
    counters, details = status["counters"], output.usage.completion_tokens_details
    assert (counters["requests"], counters["output_tokens"]) == (1, 40)
    assert counters["accepted"] == details.accepted_prediction_tokens
    assert counters["rejected"] == details.rejected_prediction_tokens


async def test_logs_name_the_session_and_never_the_prompt(api, caplog):
    caplog.set_level(logging.DEBUG)
    body = {"messages": [{"role": "user", "content": "xyzzy"}], "max_tokens": 4}
    reply = (await api.http.post("/v1/chat/completions", json=body)).json()
    assert (await api.http.post("/v1/completions", json=body)).status_code == 400
    sessions = [r.session for r in caplog.records if r.name.startswith("sdcp.frontend")]
    assert sessions == [reply["choices"][0]["sdcp"]["session"]]
    assert "xyzzy" not in caplog.text


async def test_the_front_end_imports_no_torch():
    code = "import sys, sdcp.api.server; sys.exit('torch' in sys.modules)"
    assert (await asyncio.to_thread(subprocess.run, [sys.executable, "-c", code])).returncode == 0


async def test_a_prompt_is_cached_for_its_own_key_only(cluster):
    prompt = [(11 * n) % 250 for n in range(70)]
    async with serve(cluster, api_keys=("one", "two")) as api:
        outputs = [await api.whole(prompt, max_tokens=4), await api.streamed(prompt, max_tokens=4)]
        api.client.api_key = "two"
        outputs.append(await api.whole(prompt, max_tokens=4))
    assert [output.usage.prompt_tokens_details.cached_tokens for output in outputs] == [0, 64, 0]
    assert outputs[0].tokens == outputs[1].tokens == outputs[2].tokens
