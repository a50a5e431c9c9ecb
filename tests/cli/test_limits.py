"""Past each limit of the public port, a real server refuses clearly and stays small."""

import json
import select
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from bench.growth import peak_bytes
from tests.support.commands import Served, Shell, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 1 << 20
SESSIONS = 8
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


@pytest.fixture(scope="module")
def running(tmp_path_factory, target):
    with Shell(tmp_path_factory.mktemp("limits")) as shell:
        limits = [f"router.max_sessions={SESSIONS}", f"api.buffered_bytes={16 * MIB}"]
        flags = [flag for limit in limits for flag in ("--set", limit)]
        served = Served(shell, "--target", target, *flags).wait(2)
        served.complete(prompt="warm", max_tokens=2)
        yield served


@pytest.fixture
def served(running):
    """Bounds each test's cost. CPU time stands in for quickness, since machines may be busy."""
    process = psutil.Process(running.process.pid)
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    peak, cpu_s = peak_bytes(process.pid), sum(process.cpu_times()[:2])
    yield running
    assert peak_bytes(process.pid) - peak < 64 * MIB
    assert sum(process.cpu_times()[:2]) - cpu_s < 1.5
    assert running.complete(prompt="still there?", max_tokens=2)["usage"]["completion_tokens"] == 2


def connect(served):
    return socket.create_connection(("127.0.0.1", served.http.base_url.port), timeout=60)


def many(item, key=b"prompt"):
    return lambda: b'{"%s":[%s0]}' % (key, (item + b",") * (8_000_000 // (len(item) + 1)))


def body(**members):
    return lambda: json.dumps({"prompt": "hi", **members}).encode()


def chat(count, content):
    return lambda: json.dumps({"messages": [{"role": "user", "content": content}] * count}).encode()


PAST_A_LIMIT = {
    "bytes": (lambda: b" " * (8 * MIB + 1), 413, "over 8388608 bytes"),
    "objects": (many(b"{}"), 413, "262144 may be objects"),
    "arrays": (many(b"[]", b"metadata"), 413, "262144 may be objects"),
    "strings": (many(b'"ab"'), 413, "262144 may be objects"),
    "numbers": (many(b"1e1"), 413, "1048576 JSON values"),
    "depth": (lambda: b"[" * 100_000, 400, "recursion"),
    "text": (lambda: body(prompt="word " * 1_600_000)(), 400, "context length is 256"),
    "token ids": (body(prompt=[1] * 256), 400, "context length is 256"),
    "choices": (body(n=10**9), 400, "at most 128"),
    "prompts": (body(prompt=["a"] * 129), 400, "at most 128"),
    "stops": (body(stop=["a"] * 65), 400, "at most 64 strings"),
    "a stop": (body(stop="a" * 1025), 400, "at most 1024 characters"),
    "stop tokens": (body(stop_token_ids=[1] * 1025), 400, "at most 1024 tokens"),
    "logprobs": (body(logprobs=21), 400, "from 0 to 20"),
    "m_max": (body(sdcp={"m_max": 65}), 400, "or equal to 64"),
    "ladder": (body(sdcp={"ladder": ["reduce"] * 65}), 400, "at most 64"),
    "drafters": (body(sdcp={"drafters": ["suffix"] * 65}), 400, "at most 64"),
    "sessions": (body(n=SESSIONS + 1), 429, f"limit of {SESSIONS} sessions"),
    "chat messages": (chat(10_001, "a"), 400, "at most 10000"),
    "chat parts": (chat(1, [{"type": "text", "text": "a"}] * 1025), 400, "at most 1024"),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_request_past_a_limit_is_told_which(served, limit):
    content, status, cause = PAST_A_LIMIT[limit]
    path = "/v1/chat/completions" if limit.startswith("chat") else "/v1/completions"
    until(lambda: served.status()["sessions"] == 0, "earlier sessions to end")
    reply = served.http.post(path, content=content(), headers={"content-type": "application/json"})
    assert reply.status_code == status and cause in reply.json()["error"]["message"], reply.text
    until(lambda: served.status()["sessions"] == 0, "its sessions to end")


def test_an_answer_ends_with_the_context(served):
    reply = served.complete(prompt=[1] * 250, max_tokens=10**18)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (256, "length")


def test_a_body_without_a_length_is_cut_off_and_not_kept(served):
    with connect(served) as client:
        client.sendall(HEAD + b"Transfer-Encoding: chunked\r\n\r\n")
        for _ in range(100):
            client.sendall(b"%x\r\n%s\r\n" % (MIB, bytes(MIB)))
        assert b" 413 " in client.recv(100)


def test_stalled_uploads_share_a_budget_and_keep_no_small_request_out(served):
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(served)) for _ in range(20)]
        for client in clients:
            client.sendall(HEAD + b"Content-Length: %d\r\n\r\n" % (8 * MIB) + bytes(7 * MIB))
        served.complete(prompt="small", max_tokens=1)
        until(lambda: len(select.select(clients, [], [], 0)[0]) >= 18, "the refusals")
        assert all(b" 429 " in each.recv(100) for each in select.select(clients, [], [], 0)[0])
