import json
import threading
import time

import pytest

from sdcp.cli.batch import sender
from sdcp.cli.batch.reader import Request
from sdcp.cli.endpoint import Endpoint
from sdcp.errors import SdcpError
from tests.support.scripted_api import DROP, ScriptedApi, refusal

FINE = (200, {}, {"x-request-id": "r"})


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(sender, "_LONGEST_PAUSE_S", 0.01)
    monkeypatch.setattr(sender, "_ADMITTED_S", 0.02)


async def send(api, count=1, concurrency=1, patience_s=30):
    recorded = []
    requests = (Request(n, str(n), "/v1/messages", json.dumps(n).encode()) for n in range(count))
    sending = sender.Sender(Endpoint(api.url), patience_s, lambda *each: recorded.append(each), str)
    await sending.run(requests, concurrency)
    return [answer for _, answer in recorded]


async def test_what_may_pass_is_retried_and_not_recorded():
    script = [refusal(429, "busy", "wait"), DROP, refusal(503, "not_ready", "wait"), FINE]
    with ScriptedApi(lambda _: script.pop(0)) as api:
        assert await send(api) == [(200, "r", {}, None)]
    assert api.posts == [("/v1/messages", 0)] * 4


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (refusal(400, "invalid_value", "bad\x1b[2J"), ("invalid_value", "bad?[2J")),
        ((500, {"error": {"type": "api_error", "message": "m"}}, {}), ("api_error", "m")),
        ((307, None, {"location": "/elsewhere"}), ("http_error", "status 307")),
        ((200, "html", {}), ("invalid_response", "the server's answer is not a JSON object")),
    ],
)
async def test_any_other_failure_is_recorded_at_once(reply, error):
    with ScriptedApi(lambda _: reply) as api:
        assert [answer.error for answer in await send(api)] == [error]
    assert len(api.posts) == 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (refusal(401, "invalid_api_key", "wrong"), "give a valid --api-key"),
        (refusal(503, "not_ready", "no verifier"), "served nothing .*line 0: no verifier"),
        (DROP, "served nothing"),
    ],
)
async def test_a_server_that_serves_nothing_ends_the_run(reply, cause):
    with ScriptedApi(lambda _: reply) as api, pytest.raises(SdcpError, match=cause):
        await send(api, patience_s=0.05)


async def test_a_frozen_server_ends_the_run():
    with ScriptedApi(lambda _: FINE) as api, pytest.raises(SdcpError, match="ReadTimeout"):
        api.thawed.clear()
        await send(api, patience_s=0.05)


async def test_so_many_requests_run_at_once():
    barrier = threading.Barrier(4, timeout=20)

    def answer(number):
        assert len(api.posts) <= 4 + 4 * (number // 4)
        barrier.wait()
        return FINE

    with ScriptedApi(answer) as api:
        assert len(await send(api, 8, 4)) == len(api.posts) == 8


@pytest.mark.full
async def test_a_long_answer_outlasts_the_patience_and_so_does_a_request_that_waits_for_it():
    done = threading.Event()

    def answer(number):
        if number == 0:
            time.sleep(1.5)
            done.set()
        return FINE if done.is_set() else refusal(429, "busy", "wait")

    with ScriptedApi(answer) as api:
        assert len(await send(api, 2, 2, patience_s=0.5)) == 2
