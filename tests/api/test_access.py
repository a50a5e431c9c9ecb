"""What an operator sees of requests: the access log, ids, the status and the health probe."""

import asyncio
import logging

import pytest

from sdcp.api.http import access, connections
from tests.api.serving import serve
from tests.support.cache import until

BODY = {"prompt": "a private prompt", "max_tokens": 4, "ignore_eos": True}


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "sdcp")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "sdcp.access"]


async def test_each_refusal_has_a_line_and_a_count(toy, lines):
    async with serve(toy, api_keys=("secret",)) as api:
        await api.http.post("/v1/completions", json=BODY)
        api.http.headers["authorization"] = "Bearer secret"
        await api.http.post("/v1/completions", json=BODY | {"temperature": -1})
        await api.http.post("/v1/completions", json=BODY | {"a\nforged line": 1})
        await api.http.get("/nowhere")
        await api.http.get("/v1/models", headers={"x-padding": "x" * 60_000})
        await api.http.post("/v1/completions", json=BODY)
        assert (await api.metrics())("sdcp_http_errors_total") == 5
        status = (await api.http.get("/sdcp/status")).json()
    assert lines() == [
        "refused POST '/v1/completions': status=401 code=missing_api_key",
        "refused POST /v1/completions: status=400 code=invalid_value param='temperature' key=key-1",
        "refused POST /v1/completions: status=400 code=unsupported_parameter "
        "param='a\\nforged line' key=key-1",
        "refused GET '/nowhere': status=404 key=key-1",
        "refused GET '/v1/models': status=400 code=headers_too_large",
    ]
    assert (status["counters"]["refused"], status["counters"]["errors"]) == (5, 0)
    assert status["latency_s"]["first_token"]["p50"] > 0 and status["instances"][0]["kv_used"] == 0


async def test_the_lines_have_a_rate_limit_and_say_how_many_were_left_out(toy, lines, monkeypatch):
    monkeypatch.setattr(access, "_BURST_S", 0.5)
    async with serve(toy) as api:
        for _ in range(60):
            await api.http.get("/nowhere")
        await asyncio.sleep(0.15)
        await api.http.get("/nowhere")
    unlogged = sum(int(line.partition("unlogged_before=")[2] or 0) for line in lines())
    assert unlogged and len(lines()) + unlogged == 61


@pytest.mark.parametrize("changes", [{}, {"stream": True}, {"n": 0}])
async def test_a_request_id_is_kept_in_the_reply_and_the_log(toy, changes, lines, caplog):
    async with serve(toy) as api:
        kept, odd = [
            await api.http.post(
                "/v1/completions", json=BODY | changes, headers={"x-request-id": it}
            )
            for it in ("order-17", "two words")
        ]
    assert kept.headers.get_list("x-request-id") == ["order-17"]
    assert odd.headers.get("x-request-id", "cmpl-").startswith("cmpl-")
    assert [getattr(record, "request", None) for record in caplog.records].count("order-17") == 1


async def test_a_connection_too_many_gets_a_503(toy, scorer, lines, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 8)
    async with serve(toy) as api:
        scorer.gate.clear()
        held = [asyncio.create_task(api.http.post("/v1/completions", json=BODY)) for _ in range(8)]
        await until(lambda: len(toy.router.generations) == 8)
        for _ in range(3):
            refused = await api.http.post("/v1/completions", json=BODY)
            assert refused.status_code == 503 and "retry-after" in refused.headers
        scorer.gate.set()
        assert {response.status_code for response in await asyncio.gather(*held)} == {200}
    assert lines() == ["refused a connection: status=503 code=too_many_connections"] * 3


async def test_health_follows_the_log_store_and_names_no_host(toy, lines):
    async with serve(toy) as api:
        assert (await api.http.get("/health")).status_code == 200
        await toy.rig.cache.kill()
        await until(lambda: toy.router.health.trouble)
        response = await api.http.get("/health")
        assert response.status_code == 503
        assert response.json()["error"]["message"] == "the log store is full or out of reach"
        assert "cache daemon" in (await api.http.get("/sdcp/status")).json()["trouble"]
    assert not lines()


@pytest.mark.parametrize("event_id", ["99999", "1.1"])
async def test_a_bad_last_event_id_leaves_the_live_stream_alone(toy, scorer, event_id):
    body = BODY | {"stream": True, "sdcp": {"resumable": True}}
    async with serve(toy) as api:
        scorer.gate.clear()
        async with api.http.stream("POST", "/v1/completions", json=body) as live:
            url = f"/sdcp/requests/{live.headers['x-request-id']}/stream"
            refused = await api.http.get(url, headers={"last-event-id": event_id})
            scorer.gate.set()
            rest = (await live.aread()).decode()
    assert refused.status_code == 400 and "Last-Event-ID" in refused.text
    assert '"finish_reason":"length"' in rest and "error" not in rest


async def test_a_callers_id_changes_its_stream_and_a_resumable_one_keeps_its_own(toy, scorer):
    body, headers = BODY | {"stream": True}, {"x-request-id": "proxy-1"}
    async with serve(toy) as api:
        scorer.delay_s = 0.005
        async with api.http.stream(
            "POST", "/v1/completions", json=body | {"max_tokens": 4000}, headers=headers
        ) as live:
            url = f"/sdcp/requests/{live.headers['x-request-id']}/sampling"
            assert (await api.http.post(url, json={"top_k": 2})).status_code == 200
        body["sdcp"] = {"resumable": True}
        first = await api.http.post("/v1/completions", json=body, headers=headers)
        again = await api.http.get(f"/sdcp/requests/{first.headers['x-request-id']}/stream")
    assert again.status_code == 200
