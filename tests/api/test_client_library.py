"""The API against the `openai` package's own types and helpers, and under a renewed certificate."""

import json
import ssl
from urllib.parse import urlsplit

import httpx
import pytest
import pytest_asyncio
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params

from sdcp.api.openai.schema import ChatBody, TextBody
from sdcp.frontend.request import Conversation, Message
from tests.api.serving import cluster_of, serve
from tests.support.pki import Authority
from tests.support.tiny_models import tiny_model
from tests.support.volumes import SecretVolume, der, shown

pytestmark = pytest.mark.asyncio(loop_scope="module")

HELLO = [{"role": "user", "content": "Hello"}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    async with cluster_of(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        yield cluster


async def test_only_the_parameters_of_hosted_services_are_unknown():
    for body, params in ((ChatBody, chat_params), (TextBody, text_params)):
        known = {*body.model_fields, *body.harmless, *body.unsupported}
        unknown = params.CompletionCreateParamsStreaming.__annotations__.keys() - known
        assert unknown <= {"audio", "moderation", "web_search_options"}


async def test_a_cache_hint_in_a_message_changes_nothing():
    part = {"type": "text", "text": "Hello", "prompt_cache_breakpoint": {"mode": "explicit"}}
    body = ChatBody.parse(json.dumps({"messages": [{"role": "user", "content": [part]}]}).encode())
    assert body.request().prompts == [Conversation([Message("user", "Hello", tool_calls=[])])]


async def test_the_stream_helper_rebuilds_the_reply_and_its_message_can_be_sent_back(cluster):
    async with serve(cluster) as api:
        chat = api.client.chat.completions
        request = {"model": api.model, "max_tokens": 8, "n": 3, "seed": 1, "logprobs": True}
        whole = await chat.create(messages=HELLO, **request)
        async with chat.stream(messages=HELLO, **request) as stream:
            rebuilt = (await stream.until_done()).current_completion_snapshot
        assert summary(rebuilt) == summary(whole)
        turn = rebuilt.choices[0].message.model_dump()
        again = await chat.create(messages=[*HELLO, turn, *HELLO], **request)
        assert again.usage.prompt_tokens > whole.usage.prompt_tokens


def summary(reply):
    return [
        (each.message.content, each.finish_reason, [token.bytes for token in each.logprobs.content])
        for each in reply.choices
    ]


async def test_a_stream_outlasts_the_certificate_that_it_began_under(cluster, tmp_path):
    old, new = (
        Authority(tmp_path / name).credentials("router", "https://127.0.0.1") for name in "ab"
    )
    volume = SecretVolume(tmp_path / "tls", old)
    files, body = volume.credentials, {"prompt": "a", "max_tokens": 200, "ignore_eos": True}
    before, after = (ssl.create_default_context(cafile=each.ca) for each in (old, new))
    async with (
        serve(cluster, tls_cert=files.cert, tls_key=files.key) as api,
        httpx.AsyncClient(verify=before, trust_env=False, timeout=60) as http,
    ):
        url = f"{api.server.url}/v1/completions"
        async with http.stream("POST", url, json=body | {"stream": True}) as response:
            volume.update(new)
            assert await shown("127.0.0.1", urlsplit(url).port, after) == der(new.cert)
            events = await response.aread()
    assert b'"finish_reason":"length"' in events and events.endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-8-sig"])
async def test_a_body_in_another_encoding_gets_the_same_answer(cluster, encoding):
    body = {"messages": [{"role": "user", "content": "Grüß"}], "max_tokens": 4, "temperature": 0}
    text, headers = json.dumps(body, ensure_ascii=False), {"content-type": "application/json"}
    async with serve(cluster) as api:
        usual, other = [
            (await api.http.post("/v1/chat/completions", content=data, headers=headers)).json()
            for data in (text.encode(), text.encode(encoding))
        ]
    assert other["choices"][0]["message"] == usual["choices"][0]["message"]
    assert other["usage"]["prompt_tokens"] == usual["usage"]["prompt_tokens"]
