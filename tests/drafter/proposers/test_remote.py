"""A drafter whose tokens come from a completions server, in real roles with a toy target."""

import asyncio
import gzip
import logging
import math
import ssl
import time
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from sdcp.drafter.options import Source
from sdcp.drafter.proposers.remote import server as server_module
from sdcp.drafter.proposers.remote.address import Address, ServerOptions
from sdcp.drafter.proposers.remote.dialect import Dialect
from sdcp.drafter.proposers.remote.server import DraftServer
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer
from sdcp.protocol.codes import Rule
from sdcp.router.request import BadRequest, Speculation
from tests.support.cache import until
from tests.support.draft_server import MockServer, http
from tests.support.pki import Authority
from tests.support.rig import read, sent
from tests.support.tiny_tokenizer import save_tokenizer
from tests.support.toy import ToyScorer

MODEL = ToyScorer(vocab=128)
PROMPT = list(b"hello")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(folder)
    return Tokenizer.load(folder)


@pytest.fixture
async def start(rig, tokenizer, monkeypatch):
    """Starts a mock and the roles. The router trusts the drafter."""
    monkeypatch.setattr(server_module, "_RETRY_S", 0.02)

    async def start(mock=None, insist=True, delay_s=0.0, wait_s=20.0, **options):
        mock = await stack.enter_async_context(mock or MockServer(MODEL))
        options = ServerOptions(wait_s=wait_s, **options)
        server = DraftServer(mock.url, options, tokenizer, time.monotonic, insist)
        stack.push_async_callback(server.close)
        await server.start()
        await rig.router()
        rig.scorer = ToyScorer(vocab=128, delay_s=delay_s)
        rig.verifying = await rig.verifier(rig.scorer)
        drafter = await rig.drafter(replace(Source.without_model(server.name), server=server))
        await until(lambda: drafter.metric("sdcp_draft_server_up"))
        return mock, drafter

    async with AsyncExitStack() as stack:
        yield start


async def drafts_in_a_run(rig, drafter, prompt=PROMPT, count=12):
    before = drafter.metric("sdcp_draft_server_drafts")
    assert await rig.tokens(prompt, max_tokens=count) == MODEL.greedy(prompt, count)
    return drafter.metric("sdcp_draft_server_drafts") - before


@pytest.mark.parametrize(
    ("kind", "shift", "prompt_type", "asks_with"),
    [
        ("vllm", 0, list, {"return_token_ids"}),
        ("llama", 0, list, {"logprobs"}),
        ("takes-ids", 0, list, set()),
        ("text", 0, str, set()),
        ("vllm", 1, str, set()),  # another tokenizer
    ],
)
async def test_ids_are_used_as_far_as_the_server_shares_them(
    rig, start, kind, shift, prompt_type, asks_with
):
    mock, drafter = await start(MockServer(MODEL, kind, shift))
    drafts = await drafts_in_a_run(rig, drafter, count=40)
    assert rig.verifying.metric("sdcp_spec_decode_num_accepted_tokens_total") >= max(10, drafts)
    last = mock.requests[-1]
    assert last["model"] == "first" and type(last["prompt"]) is prompt_type
    assert last.keys() == {"model", "prompt", "max_tokens", "temperature"} | asks_with


async def test_it_gets_no_rule_2_even_if_trusted_and_requests_name_no_server(rig, start):
    mock, drafter = await start(model="second")
    sampled = {"max_tokens": 8, "sampling": {"temperature_milli": 1000}}
    await rig.tokens(PROMPT, speculation=Speculation(rule=2), **sampled)
    assert not sent(drafter, "POST", "assignments")
    await rig.tokens(PROMPT, **sampled)
    assert sent(drafter, "POST", "assignments")[0]["contract"]["rule"] == Rule.COUPLED
    assert {request["model"] for request in mock.requests} == {"second"}
    async with MockServer(MODEL) as other:
        with pytest.raises(BadRequest, match="no drafter runs"):
            await rig.tokens(PROMPT, speculation=Speculation(drafters=(f"{other.url}/v1",)))
        assert not other.heads


async def test_garbage_never_changes_the_output_and_drafting_resumes(rig, start, caplog):
    caplog.set_level(logging.DEBUG, "sdcp.drafter")
    mock, drafter = await start(api_key="sesame")

    async def endless(_, writer):
        writer.write(b"HTTP/1.1 200 X\r\n\r\n")
        while True:
            writer.write(b" " * 65536)
            await writer.drain()

    def saying(answer):
        return lambda *_: asyncio.sleep(0, answer)

    async with MockServer(MODEL) as elsewhere:
        faults = {
            "is over": endless,
            "not followed": saying(http(b"", 307, f"location: {elsewhere.url}/v1/completions")),
            "answered 401": saying(http({"error": "sesame is the wrong key"}, 401)),
            "connection failed": saying(b"sesame\r\n\r\n"),
            "not JSON": saying(http(gzip.compress(bytes(1 << 20)), 200, "content-encoding: gzip")),
            "is not JSON": saying(http(b"[" * 100_000)),
            "no choices": saying(http({"choices": [{"text": 7}]})),
        }
        for cause, mock.fault in faults.items():
            assert await drafts_in_a_run(rig, drafter, count=4) == 0
            await until(lambda: not drafter.metric("sdcp_draft_server_up"))
            assert cause in drafter.role.server.trouble
            mock.fault = None
            await until(lambda: drafter.metric("sdcp_draft_server_up"))
        assert not elsewhere.heads
    assert await drafts_in_a_run(rig, drafter) > 0
    for ids in ([200] * 999, [-1], [2**70], [1.5], [None], "ids"):
        mock.fault = saying(http({"choices": [{"text": "\ud800é", "token_ids": ids}]}))
        assert await drafts_in_a_run(rig, drafter, count=3) == 0
    assert all("Bearer sesame" in head for head in mock.heads)
    assert "drafting without" in caplog.text and "sesame" not in caplog.text
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


async def test_a_dead_server_is_used_again_within_the_same_session(rig, start):
    mock, drafter = await start()
    seen = []

    async def kill():
        await mock.__aexit__()
        await until(lambda: not drafter.metric("sdcp_draft_server_up"))
        rig.scorer.gate.clear()
        seen.append(drafter.metric("sdcp_draft_server_drafts"))
        await mock.__aenter__()
        await until(lambda: drafter.metric("sdcp_draft_server_up"))
        rig.scorer.gate.set()

    generation = await rig.generate(PROMPT, max_tokens=200, speculation=Speculation(m_max=2))
    assert await read(generation, {5: kill}) == MODEL.greedy(PROMPT, 200)
    assert 0 < seen[0] < drafter.metric("sdcp_draft_server_drafts")


async def test_a_frozen_server_is_waited_for_once(rig, start):
    mock, drafter = await start(wait_s=0.5)
    thawed = asyncio.Event()

    async def frozen(*_):
        await thawed.wait()

    mock.fault = frozen
    assert await drafts_in_a_run(rig, drafter) == 0
    assert [request["prompt"][:5] for request in mock.requests].count(PROMPT) == 1
    assert not drafter.metric("sdcp_draft_server_up")
    # From now on, a round that waited would run into the test's timeout.
    server = drafter.role.server
    server._options = replace(server._options, wait_s=3600)
    assert await drafts_in_a_run(rig, drafter) == 0
    thawed.set()
    await until(lambda: drafter.metric("sdcp_draft_server_up"))
    assert await drafts_in_a_run(rig, drafter) > 0


async def test_a_server_that_was_slower_than_the_wait_is_timed_again_and_used(rig, start, caplog):
    """A late call replaces the latency. The probe that then finds it up does not time it."""
    mock, drafter = await start(delay_s=0.02, wait_s=0.3)

    async def delay_a_warm_call(request, _):
        if len(request["prompt"]) > len(PROMPT) and request["prompt"][: len(PROMPT)] == PROMPT:
            await asyncio.sleep(1.5)

    mock.fault = delay_a_warm_call
    await drafts_in_a_run(rig, drafter, count=40)
    await until(lambda: drafter.role.server.call_s[:1] == (math.inf,))
    mock.fault = None
    assert await drafts_in_a_run(rig, drafter, count=40) > 0
    assert min(request["max_tokens"] for request in mock.requests) > 0
    assert "drafting failed" not in caplog.text


async def test_one_sessions_stuck_or_refused_call_leaves_the_others_drafting(rig, start):
    mock, drafter = await start()
    stuck, released = asyncio.Event(), asyncio.Event()

    async def fault(request, _):
        if request["prompt"][:2] == [1, 1]:
            stuck.set()
            await released.wait()
        return http({}, 400) if request["prompt"][:2] == [2, 2] else None

    mock.fault = fault
    waiting = await rig.generate([1, 1], max_tokens=6)
    await stuck.wait()
    assert await drafts_in_a_run(rig, drafter, [2, 2]) == 0
    assert await drafts_in_a_run(rig, drafter) > 0
    released.set()
    assert await read(waiting) == MODEL.greedy([1, 1], 6)


async def test_a_server_is_asked_only_while_its_latency_pays(rig, start):
    mock, drafter = await start(insist=False, delay_s=0.03)
    assert await drafts_in_a_run(rig, drafter, count=30) > 0
    mock.fault = lambda *_: asyncio.sleep(1.0)
    assert await drafts_in_a_run(rig, drafter, count=60) <= 3
    mock.fault = None
    for _ in range(20):
        if await drafts_in_a_run(rig, drafter):
            return
    pytest.fail("the server was not used again")


async def test_timing_the_server_never_takes_the_place_of_asking_it(rig, start):
    """Rounds are slower than the interval between timings, and the first gets no draft."""
    mock, drafter = await start(delay_s=0.1)

    async def refuse_the_first(request, _):
        await asyncio.sleep(0.03)
        return http({}, 400) if request["prompt"] == PROMPT else None

    mock.fault = refuse_the_first
    drafts = await drafts_in_a_run(rig, drafter, count=30)
    assert drafts > rig.verifying.metric("sdcp_spec_decode_num_drafts_total") / 2


async def test_an_https_server_needs_a_trusted_certificate(tokenizer, tmp_path):
    authority = Authority(tmp_path / "authority")
    own = authority.credentials("router", "https://127.0.0.1:1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(own.cert, own.key)
    troubles = []
    async with MockServer(MODEL, tls=tls) as mock:
        url = mock.url.replace("//", "//user:sesame@")
        for ca in (None, authority.ca):
            server = DraftServer(url, ServerOptions(ca=ca, wait_s=60), tokenizer, time.monotonic)
            await server.start()
            await server.close()
            troubles.append((server.trouble, bool(mock.heads)))
    assert "not trusted" in troubles[0][0] and not troubles[0][1] and troubles[1] == (None, True)
    assert "Basic dXNlcjpzZXNhbWU=" in mock.heads[0]


def test_ids_that_do_not_spell_the_text_give_way_to_it(tokenizer):
    dialect = Dialect(tokenizer, "m", True, {"logprobs": 1})
    merged = {"text": "é\ufffdx", "logprobs": {"content": [{"id": 0xA9}]}}
    assert dialect.read({"choices": [merged]}, 8) == (list("é".encode()), False)
    ended = {"text": "a", "sdcp": {"tokens": [{"id": 97}, {"id": 256}]}}
    assert dialect.read({"choices": [ended]}, 8) == ([97, 256], True)
    assert b'"<|start|>a"' in Dialect(tokenizer, "m").request([257, 97], 1)


@pytest.mark.parametrize(
    ("url", "base", "basic"),
    [
        ("http://Host:80", "http://host:80/v1", None),
        ("https://a:b%2F@[::1]/x/v1/", "https://[::1]/x/v1", "YTpiLw=="),
        ("http://token@host/v1/completions", "http://host/v1", "dG9rZW46"),
    ],
)
def test_a_url_is_split_from_its_credentials(url, base, basic):
    assert Address.parse(url) == Address(base, basic)


@pytest.mark.parametrize(
    "url",
    [
        "ftp://a:sesame@host",
        "http://a:sesame/@host",
        "http://a:1/sesame@host",
        "http://host?key=sesame",
        "http://a:sesame@",
        "http://a:sesame @host",
        "http://[sesame",
    ],
)
def test_a_bad_url_is_refused_unquoted(url):
    with pytest.raises(SdcpError, match="draft server's URL") as refusal:
        Address.parse(url)
    assert "sesame" not in str(refusal.value)


def test_a_key_file_holds_one_key(tmp_path):
    options = ServerOptions(api_key_file=tmp_path / "key")
    with pytest.raises(SdcpError, match="cannot read"):
        options.key()
    options.api_key_file.write_text("sesame\r\n")
    assert options.key() == "sesame"
    options.api_key_file.write_text("sesame\nsesame")
    with pytest.raises(SdcpError, match="one key"):
        options.key()


async def test_a_server_that_must_be_asked_still_gives_way_to_a_right_prediction(rig, start):
    _, drafter = await start()
    output = MODEL.greedy(PROMPT, 60)
    assert await rig.tokens(PROMPT, max_tokens=60, prediction=output) == output
    assert drafter.metric("sdcp_draft_server_drafts") == 0
