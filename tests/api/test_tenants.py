"""Named keys, their limits and shares, and what one request may cost."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from sdcp.api.openai import replies
from sdcp.errors import SdcpError
from sdcp.frontend.keys import Key, read_keys
from sdcp.sampling import shared
from tests.api.serving import serve
from tests.support.cache import until
from tests.support.rig import sent
from tests.support.tiny_tokenizer import TOKENIZER_SIZE

KEYS = """
[keys.alice]
key = "a-secret"
max_sessions = 2

[keys.bob]
key = "b-secret"
tokens_per_minute = 60
"""


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def post(api, key, **body):
    body = {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True, "temperature": 0} | body
    return api.http.post("/v1/completions", json=body, headers=bearer(key))


async def hold(stack, api, key, **body):
    """Opens a stream, and leaves it open."""
    body = {"prompt": [1], "max_tokens": 4000, "ignore_eos": True, "stream": True} | body
    stream = api.http.stream("POST", "/v1/completions", json=body, headers=bearer(key))
    return await stack.enter_async_context(stream)


@pytest.fixture
def keys_file(tmp_path):
    (path := tmp_path / "keys.toml").write_text(KEYS)
    return path


async def test_keys_are_added_changed_and_removed_without_a_restart(toy, keys_file, caplog):
    async with serve(toy, keys_file=keys_file) as api:

        async def statuses():
            return [(await post(api, key)).status_code for key in ("a-secret", "c-secret")]

        assert await statuses() == [200, 401]
        keys_file.write_text(KEYS.replace("a-secret", "c-secret"))
        assert await statuses() == [401, 200]
        for broken in ("", "[keys.alice]\nkey = a-secret"):
            keys_file.write_text(broken)
            assert await statuses() == [401, 200]
        keys_file.write_text("[keys]")
        assert await statuses() == [401, 401]
    assert "not valid TOML" in caplog.text and "secret" not in caplog.text


async def test_a_key_is_held_to_its_sessions(toy, scorer, keys_file):
    async with serve(toy, keys_file=keys_file) as api:
        scorer.gate.clear()
        async with AsyncExitStack() as stack:
            opened = [await hold(stack, api, "a-secret") for _ in range(3)]
            assert [response.status_code for response in opened] == [200, 200, 429]
            assert (await hold(stack, api, "b-secret")).status_code == 200
        scorer.gate.set()
        await api.idle()
        assert (await post(api, "a-secret", n=2)).status_code == 200
        assert (await post(api, "a-secret", n=3)).json()["error"]["param"] == "n"


async def test_a_key_is_held_to_its_tokens_and_its_usage_is_counted(toy, keys_file):
    async with serve(toy, keys_file=keys_file, api_keys=("operator",)) as api:
        assert (await post(api, "b-secret", max_tokens=87)).status_code == 200
        refused = await post(api, "b-secret")
        assert refused.status_code == 429 and "60 tokens a minute" in refused.text
        assert 20 <= int(refused.headers["retry-after"]) <= 31
        assert (await post(api, "a-secret")).status_code == 200
        for path in ("/metrics", "/sdcp/status"):
            assert (await api.http.get(path, headers=bearer("a-secret"))).status_code == 403
        api.http.headers.update(bearer("operator"))
        total = await api.metrics()
    assert total("sdcp_key_tokens_total", key="bob", kind="prompt") == 3
    assert total("sdcp_key_tokens_total", key="bob", kind="output") == 87
    assert total("sdcp_key_refusals_total", key="bob", limit="tokens") == 1
    assert total("sdcp_key_requests_total", key="alice") == 1
    assert total("sdcp_key_sessions") == 0


@pytest.mark.parametrize("event_id", ["", "f"])
async def test_a_resumed_response_is_charged_once_for_each_token(toy, scorer, event_id):
    async with serve(toy, api_keys=("one",)) as api:
        api.http.headers.update(bearer("one"))
        scorer.gate.clear()
        async with AsyncExitStack() as stack:
            first = await hold(stack, api, "one", max_tokens=50, sdcp={"resumable": True})
        await api.idle()
        scorer.gate.set()
        for _ in range(2):
            url = f"/sdcp/requests/{first.headers['x-request-id']}/stream"
            (await api.http.get(url, headers={"last-event-id": event_id})).raise_for_status()
            await api.idle()
        assert (await api.metrics())("sdcp_key_tokens_total", kind="output") == 50


@pytest.mark.parametrize(("keys", "admitted"), [(("one",), 4), (("one", "two"), 3)])
async def test_one_key_cannot_take_the_others_share(toy, scorer, keys, admitted):
    async with serve(toy, api_keys=keys) as api, AsyncExitStack() as stack:
        scorer.gate.clear()
        stack.callback(scorer.gate.set)
        statuses = [(await hold(stack, api, "one", n=4)).status_code for _ in range(5)]
        assert statuses == [200] * admitted + [429] * (5 - admitted)
        assert len(keys) == 1 or (await hold(stack, api, "two", n=4)).status_code == 200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_gives_the_same_keys(keys_file, encoding):
    keys_file.write_bytes(KEYS.replace("\n", "\r\n").encode(encoding))
    assert read_keys(keys_file) == [
        Key("alice", "a-secret", 2, None, False),
        Key("bob", "b-secret", None, 60, False),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (KEYS.replace("b-secret", "a-secret"), "bob has the same key as alice"),
        (KEYS.replace("a-secret", "a secret"), "key of alice must be ASCII"),
        (KEYS.replace("max_sessions", "sessions"), "keys.alice.sessions: extra"),
        (KEYS.replace("= 60", "= 0"), "keys.bob.tokens_per_minute"),
        (KEYS.replace("bob", '"b o b"'), "the name 'b o b'"),
        ("version = 2\n" + KEYS, "version"),
        ('[keys]\na-secret = "alice"', "give each key a table"),
        (KEYS.encode("utf-16"), "not UTF-8"),
        ("#" * (2 << 20), "is over"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_cause_and_no_secret(keys_file, content, cause):
    keys_file.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(SdcpError, match=cause) as refusal:
        read_keys(keys_file)
    assert "secret" not in str(refusal.value).replace(str(keys_file), "")


@pytest.mark.parametrize(("given", "passed"), [(-100, -100), (2**70, 2**63 - 1), ("high", None)])
async def test_priority_reaches_verifier_and_drafter(toy, given, passed):
    drafter = await toy.rig.drafter("suffix")
    async with serve(toy) as api:
        assert (await post(api, "none", priority=given)).status_code == 200
    messages = sent(toy.verifier, "POST", "sessions") + sent(drafter, "POST", "assignments")
    assert [message.get("x_priority") for message in messages] == [passed, passed]


async def test_a_reply_that_may_pass_its_budget_is_refused_or_limited(toy):
    async with serve(toy, reply_bytes=100_000) as api:
        error = (await post(api, "none", n=4, max_tokens=1000, logprobs=20)).json()["error"]
        assert error["param"] == "max_tokens" and "at most 40 for 4" in error["message"]
        unlimited = (await post(api, "none", n=4, max_tokens=None, logprobs=20)).json()
        assert unlimited["usage"]["completion_tokens"] == 4 * 40


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
async def test_a_large_reply_comes_in_chunks_and_is_the_same(toy, route, monkeypatch):
    body = {"max_tokens": 70, "n": 2, "seed": 1, "ignore_eos": True, "sdcp": {"tokens": True}}
    chat = {"messages": [{"role": "user", "content": "é"}], "logprobs": True, "top_logprobs": 20}
    body |= chat if "chat" in route else {"prompt": "é", "logprobs": 20}
    async with serve(toy) as api:
        chunked = await api.http.post(f"/v1/{route}", json=body)
        monkeypatch.setattr(replies, "_AT_ONCE", 10**6)
        whole = await api.http.post(f"/v1/{route}", json=body)
    assert "content-length" in whole.headers and "content-length" not in chunked.headers

    def content(response):
        choices = json.loads(response.content)["choices"]
        return [choice | {"sdcp": choice["sdcp"]["tokens"]} for choice in choices]

    assert content(chunked) == content(whole)
    choice = content(whole)[1]
    shown = sum(token["id"] < 256 or "chat" not in route for token in choice["sdcp"])
    assert {len(entries) for entries in choice["logprobs"].values() if entries} == {shown}


async def test_all_choices_share_one_logit_bias_of_a_bounded_size(toy, scorer, monkeypatch):
    bias = dict.fromkeys(map(str, range(TOKENIZER_SIZE)), 1)
    async with serve(toy) as api:
        scorer.gate.clear()
        before = len(shared._LISTS)
        reply = asyncio.create_task(post(api, "none", n=8, logit_bias=bias))
        await until(lambda: toy.verifier.metric("sdcp_sessions") == 8)
        requests = [generation.request for generation in toy.router.generations.values()]
        assert len({id(request.options["bias_tokens"]) for request in requests}) == 1
        assert 0 < len(shared._LISTS) <= before + 2
        scorer.gate.set()
        assert (await reply).status_code == 200
        monkeypatch.setattr("sdcp.frontend.prepare.MAX_BIASES", 7 * TOKENIZER_SIZE)
        refused = await post(api, "none", n=8, logit_bias=bias)
        assert refused.json()["error"]["param"] == "logit_bias"
