"""The Messages API through real roles and Anthropic's client. A script stands in for weights."""

import asyncio
import json
import tempfile
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import anthropic
import jsonschema
import pydantic
import pytest
import pytest_asyncio

from sdcp.api.http import sse
from sdcp.frontend.completion import ServedModel
from sdcp.models import Tokenizer
from tests.api.anthropic.calling import client_of, error_in, events_in, folded, gist, message_in
from tests.api.serving import Cluster, cluster_of, serve
from tests.frontend.chat.families import END, FAMILIES, OSLO, QUESTION, WEATHER, save_tokenizer
from tests.support import toy
from tests.support.cache import until
from tests.support.rig import Rig
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

SCHEMA = WEATHER["function"]["parameters"]
TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
THINK = "<think>\nDéjà vu.\n</think>\n\n"
ON = {"type": "adaptive"}
CONTEXT = 1024


def call(arguments):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


CALL = call(json.dumps(OSLO))


class Scripted(toy.ToyScorer):
    """Says its `script` as far as it is let. Off the script it is the toy model."""

    def __init__(self, tokenizer, script, **options):
        super().__init__(vocab=tokenizer.size, context=CONTEXT, **options)
        [self._turn], self._script = tokenizer.encode("<|turn|>"), script

    def logits(self, tokens):
        row, back = super().logits(tokens), reversed(tokens)
        said = [*takewhile(self._turn.__ne__, back)][::-1]
        if said == self._script[: len(said)] != self._script:
            row[self._script[len(said)]] += 30
        return row


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served(tmp_path_factory):
    """A server, and two `spare` routers of its cluster."""
    model = save_tokenizer(tmp_path_factory.mktemp("model"), "added")
    tokenizer, script = Tokenizer.load(model, FAMILIES["qwen3"].template), []
    card = replace(toy.card(), folder=model, tokenizer=tokenizer.digest)
    with tempfile.TemporaryDirectory() as folder:
        async with Rig(Path(folder), card=card) as rig:
            routers = [(await rig.router()).role for _ in range(3)]
            verifier = await rig.verifier(scorer := Scripted(tokenizer, script))
            await rig.drafter(Scripted(tokenizer, script, noise=0.3), suffix=False)
            model = ServedModel(rig.target, tokenizer)
            first, *spare = (Cluster(rig, router, verifier, model) for router in routers)
            async with serve(first) as api, client_of(api) as api.anthropic:

                def say(text):
                    script[:] = tokenizer.encode(f"assistant\n{text}{END}") if text else []

                api.say, api.scorer, api.spare = say, scorer, spare
                yield api


@pytest.fixture
def api(served):
    served.say("It rains.")
    return served


def body_of(**members):
    return {"messages": QUESTION, "max_tokens": 200, "temperature": 0, **members}


async def post(api, path="", headers=None, **members):
    return await api.http.post(f"/v1/messages{path}", json=body_of(**members), headers=headers)


async def ask(api, **members):
    """The gist of a reply, which is the same whole and streamed, and has the counted prompt."""
    whole = gist(message_in(await post(api, **members)))
    assert gist(folded(events_in(await post(api, stream=True, **members)))) == whole
    assert (await post(api, "/count_tokens", **members)).json() == {"input_tokens": whole["input"]}
    return whole


@pytest.fixture
def prompts(api, monkeypatch):
    """The text of each prompt that reaches the router."""
    seen, generate = [], api.cluster.router.generate

    def noted(request):
        seen.append(b"".join(map(api.cluster.model.tokenizer.token_bytes, request.prompt)).decode())
        return generate(request)

    monkeypatch.setattr(api.cluster.router, "generate", noted)
    return seen


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("beta", [False, True], ids=["stable", "beta"])
async def test_the_client_runs_a_tool_loop(api, prompts, streams, beta):
    messages = api.anthropic.beta.messages if beta else api.anthropic.messages
    request = {"model": api.model, "tools": TOOLS, "system": "Be brief.", "thinking": ON}
    request |= {"betas": ["interleaved-thinking-2025-05-14"]} if beta else {}

    async def create(history):
        if not streams:
            return await messages.create(messages=history, max_tokens=200, **request)
        async with messages.stream(messages=history, max_tokens=200, **request) as stream:
            return await stream.get_final_message()

    api.say(f"{THINK}I will look.\n{CALL}")
    first = await create(QUESTION)
    thought, text, use = first.content
    assert (thought.thinking, text.text, use.input) == ("Déjà vu.", "I will look.", OSLO)
    assert (use.name, first.stop_reason, first.model) == ("weather", "tool_use", api.model)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Snow"}
    history = [*QUESTION, first.to_param(), {"role": "user", "content": [result]}]
    api.say("It snows.")
    second = await create(history)
    assert ([block.text for block in second.content], second.stop_reason) == (
        ["It snows."],
        "end_turn",
    )
    assert f"Déjà vu.I will look.{CALL}{END}<|turn|>tool\nSnow{END}" in prompts[1]
    count = await messages.count_tokens(messages=history, **request)
    assert count.input_tokens == second.usage.input_tokens


async def test_one_seed_gives_the_text_of_a_chat_completion(api, prompts):
    api.say("")
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": OSLO}
    said = [{"type": "thinking", "thinking": "Hm", "signature": "theirs"}, use]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Snow"}
    ours = [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}]
    made = {"id": "a", "function": {"name": "weather", "arguments": json.dumps(OSLO)}}
    theirs = [
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "a", "content": "Snow"},
    ]
    common = {"seed": 7, "max_tokens": 16, "top_k": 40, "presence_penalty": 1}
    body = common | {"system": "Hi", "messages": QUESTION + ours, "tools": TOOLS}
    message = message_in(
        await api.http.post("/v1/messages", json=body | {"sdcp": {"tokens": True}})
    )
    system = [{"role": "system", "content": "Hi"}]
    body = common | {"messages": system + QUESTION + theirs, "tools": [WEATHER]}
    chat = await api.http.post("/v1/chat/completions", json=body | {"sdcp": {"tokens": True}})
    [choice] = chat.json()["choices"]
    assert prompts[0] == prompts[1]
    assert message["content"] == [{"type": "text", "text": choice["message"]["content"]}]
    ids = [[token["id"] for token in each["sdcp"]["tokens"]] for each in (message, choice)]
    assert ids[0] == ids[1] and len(set(ids[0])) > 8


async def test_thinking_has_a_budget_and_can_be_omitted_or_turned_off(api, prompts):
    api.say(f"{THINK}Yes.")
    shown = await ask(api, thinking={"type": "enabled", "budget_tokens": 1024})
    assert shown["content"] == [
        {"type": "thinking", "thinking": "Déjà vu.", "signature": "sdcp1."},
        {"type": "text", "text": "Yes."},
    ]
    cut = await ask(api, thinking={"type": "enabled", "budget_tokens": 2}, max_tokens=12)
    assert (cut["content"][0]["thinking"], cut["thinking"]) == ("D", 2)
    off = await ask(api, thinking={"type": "disabled"}, max_tokens=12)
    assert [block["type"] for block in off["content"]] == ["text"]

    omitted = await ask(api, thinking=ON | {"display": "omitted"})
    assert omitted["content"][0] == {
        "type": "thinking",
        "thinking": "",
        "signature": "sdcp1.RMOpasOgIHZ1Lg==",
    }
    for reply in (shown, omitted):
        turn = {"role": "assistant", "content": reply["content"]}
        message_in(await post(api, messages=[*QUESTION, turn, *QUESTION], max_tokens=1))
    assert prompts[-1] == prompts[-2] and "Déjà vu.Yes." in prompts[-1]


@pytest.mark.parametrize(("prefill", "rest"), [("It", " rains."), ("", "It rains.")])
async def test_a_last_assistant_message_is_continued(api, prompts, prefill, rest):
    reply = await ask(api, messages=[*QUESTION, {"role": "assistant", "content": prefill}])
    assert reply["content"] == [{"type": "text", "text": rest}]
    assert prompts[0].endswith(f"Rain?{END}<|turn|>assistant\n{prefill}")


@pytest.mark.parametrize(
    ("members", "text", "stop"),
    [
        ({"stop_sequences": ["x", "ain"]}, "It r", ("stop_sequence", "ain")),
        ({"stop_sequences": ["It"]}, "", ("stop_sequence", "It")),
        ({"stop_sequences": [".!"]}, "It rains.", ("end_turn", None)),
        ({"max_tokens": 2}, "It", ("max_tokens", None)),
        ({"max_tokens": 0}, "", ("max_tokens", None)),
        ({"system": "x" * (CONTEXT - 36)}, "It r", ("model_context_window_exceeded", None)),
    ],
)
async def test_each_way_to_stop_has_its_reason(api, members, text, stop):
    reply = await ask(api, **members)
    assert reply["content"] == [{"type": "text", "text": text}] * bool(text)
    assert reply["stop"] == stop


@pytest.mark.parametrize(
    ("written", "members", "kept", "reason"),
    [
        ("{'city': Oslo}", {}, "{'city': Oslo}", "tool_use"),
        ('{"days": NaN}', {}, '{"days": NaN}', "tool_use"),
        ('{"days": 1e999}', {}, '{"days": 1e999}', "tool_use"),
        ('{"city": "\\ud800"}', {}, '{"city": "\\ud800"}', "tool_use"),
        ('{"city": "Oslo"}', {"max_tokens": 47}, '{"city": "Os', "max_tokens"),
        ('{"city": "Oslo"}', {"stop_sequences": ["lo"]}, '{"city": "Os', "stop_sequence"),
    ],
)
async def test_input_that_is_no_json_object_is_kept_as_text(api, written, members, kept, reason):
    api.say(call(written))
    reply = await ask(api, tools=TOOLS, **members)
    [use] = reply["content"]
    assert (use["input"], reply["stop"][0]) == ({"invalid_arguments": kept}, reason)


async def test_tool_choice_and_formats_bind_the_model(api, prompts):
    api.say(f"{CALL}\n{CALL}")
    for choice, calls in [({}, 2), ({"disable_parallel_tool_use": True}, 1)]:
        reply = await ask(api, tools=TOOLS, tool_choice={"type": "auto", **choice})
        assert [block["input"] for block in reply["content"]] == [OSLO] * calls
    await post(api, tools=TOOLS, tool_choice={"type": "none"}, max_tokens=1)
    assert "weather" not in prompts[-1]

    api.say(call('{"city": "Rome"}'))
    one = {"disable_parallel_tool_use": True}
    for members in (
        {"tools": TOOLS, "tool_choice": {"type": "any", **one}},
        {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "weather"}},
        {"tools": [TOOLS[0] | {"strict": True}], "tool_choice": {"type": "auto", **one}},
    ):
        jsonschema.validate(message_in(await post(api, **members))["content"][0]["input"], SCHEMA)

    class Sky(pydantic.BaseModel):
        rains: bool

    api.say('{"rains": true, "and": 1}')
    request = {"model": api.model, "messages": QUESTION, "max_tokens": 99, "output_format": Sky}
    assert (await api.anthropic.messages.parse(**request)).parsed_output == Sky(rains=True)


async def test_a_request_in_the_shape_of_claude_codes_keeps_its_prompt(api, prompts):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h", "scope": "global"}}
    schema = SCHEMA | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    use = {
        "type": "tool_use",
        "id": "t",
        "name": "Skill",
        "input": {},
        "caller": {"type": "direct"},
    }
    found = [{"type": "tool_reference", "tool_name": "Skill"}]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi", **cached}]},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "t", "content": found}],
        },
        {"role": "system", "content": [{"type": "text", "text": "9 tokens left", **cached}]},
    ]
    for nonce in ("36ee5", "0aaa9"):
        billing = f"x-anthropic-billing-header: cc_version=2.1.177; cc_entrypoint=cli; cch={nonce};"
        response = await post(
            api,
            "?beta=true",
            {"anthropic-beta": "claude-code-20250219", "authorization": "Bearer x", "x-app": "cli"},
            system=[{"type": "text", "text": billing}, {"type": "text", "text": "Code.", **cached}],
            messages=messages,
            tools=[{"name": "Skill", "input_schema": schema, "defer_loading": True}],
            metadata={"user_id": "{}"},
            max_tokens=32_000,
            thinking=ON,
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "xhigh"},
            stream=True,
        )
        assert folded(events_in(response))["stop_reason"] == "end_turn"
    assert prompts[0] == prompts[1] and "<|turn|>system\nCode." in prompts[0]
    assert prompts[0].endswith(f"<|turn|>system\n9 tokens left{END}<|turn|>assistant\n")


async def test_cached_tokens_are_counted_apart_from_the_input(tmp_path):
    async with cluster_of(tiny_model(tmp_path)) as cluster, serve(cluster) as api:
        request = {"system": "x" * 60, "max_tokens": 1}
        first = message_in(await post(api, **request))["usage"]
        second = folded(events_in(await post(api, stream=True, **request)))["usage"]
    assert first["cache_read_input_tokens"] == 0 < second["cache_read_input_tokens"]
    assert first["input_tokens"] == second["input_tokens"] + second["cache_read_input_tokens"]


async def test_errors_are_the_clients_exceptions(api):
    request = {"model": api.model, "messages": QUESTION, "max_tokens": 5}
    with pytest.raises(anthropic.NotFoundError, match="'claude' does not exist") as caught:
        await api.anthropic.messages.create(**request | {"model": "claude"})
    assert error_in(caught.value.response)[:2] == (404, "not_found_error")
    assert caught.value.request_id.startswith("req_")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        await api.anthropic.messages.create(**request, system="x" * CONTEXT)
    count = await post(api, "/count_tokens", system="x" * CONTEXT)
    assert count.json()["input_tokens"] > CONTEXT and count.headers["request-id"]

    strict = [{"name": "a", "input_schema": {"type": "array"}, "strict": True}]
    never = {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}
    for members, cause in [
        ({"tools": strict}, "tools[0].input_schema of the tool a"),
        ({"output_config": never}, "output_config.format "),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences may list at most 64"),
    ]:
        status, kind, message = error_in(await post(api, **members))
        assert (status, kind, message[: len(cause)]) == (400, "invalid_request_error", cause)
    for response, status, kind in [
        (await api.http.get("/v1/messages"), 405, "invalid_request_error"),
        (await post(api, "/batches"), 404, "not_found_error"),
        (await post(api, headers={"host": "other.example"}), 403, "permission_error"),
        (await post(api, headers={"content-type": "text/plain"}), 415, "invalid_request_error"),
        (await post(api, headers={"x-long": "x" * (17 << 10)}), 400, "invalid_request_error"),
    ]:
        assert error_in(response)[:2] == (status, kind)
    for members in ({}, {"model": "claude"}, {"stream": True}):
        headers = (await post(api, headers={"x-request-id": "mine"}, **members)).headers
        assert (headers["request-id"], headers["x-request-id"]) == ("mine", "mine")


async def test_keys_and_their_limits_hold(api, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[keys.a]\nkey = "one"\ntokens_per_minute = 10\n')
    request = {"model": api.model, "messages": QUESTION, "max_tokens": 50}
    async with serve(api.spare[0], keys_file=keys, max_body_bytes=500) as keyed:
        assert error_in(await post(keyed))[:2] == (401, "authentication_error")
        async with client_of(keyed, "two") as client:
            for attempt in (client.models.list(), client.messages.create(**request)):
                with pytest.raises(anthropic.AuthenticationError) as caught:
                    await attempt
                assert error_in(caught.value.response)[2] == "the API key is wrong"
        large = await post(keyed, headers={"x-api-key": "one"}, system="x" * 500)
        assert error_in(large) == (413, "invalid_request_error", "the body is over 500 bytes")
        async with client_of(keyed, "one") as client:
            reply = await client.messages.create(**request)
            assert reply._request_id == reply.id
            with pytest.raises(anthropic.RateLimitError) as caught:
                await client.messages.create(**request)
        assert error_in(caught.value.response)[1] == "rate_limit_error"
        assert int(caught.value.response.headers["retry-after"]) > 1


async def test_the_models_have_the_shape_of_the_api_that_asks(api):
    [listed] = [model async for model in api.anthropic.models.list()]
    assert listed == await api.anthropic.models.retrieve(api.model)
    assert (listed.id, listed.max_input_tokens) == (api.model, CONTEXT - 1)
    assert (await api.anthropic.beta.models.retrieve(api.model)).id == api.model
    for cursor in ("after_id", "before_id"):
        assert (await api.anthropic.models.list(**{cursor: api.model})).data == []
    with pytest.raises(anthropic.BadRequestError, match="limit needs an integer from 1 to 1000"):
        await api.anthropic.models.list(limit=0)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await api.anthropic.models.retrieve("claude")
    assert (await api.client.models.retrieve(api.model)).max_model_len == CONTEXT


async def test_a_waiting_stream_has_pings_and_a_failure_is_an_event(api, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)
    api.scorer.gate.clear()
    try:
        async with serve(api.spare[0], drain_s=0) as closing, client_of(closing) as client:
            raw = asyncio.create_task(post(closing, stream=True))
            request = {"model": api.model, "messages": QUESTION, "max_tokens": 9, "stream": True}
            stream = await client.messages.create(**request)
            await until(lambda: len(closing.cluster.router.generations) == 2)
            await asyncio.sleep(0.05)
            await closing.server.close()
            with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
                [event async for event in stream]
            start, *pings, error = [event for _, event in events_in(await raw)]
    finally:
        api.scorer.gate.set()
    assert start["type"] == "message_start" and {ping["type"] for ping in pings} == {"ping"}
    assert error["error"] == {"type": "overloaded_error", "message": "the server is shutting down"}


@pytest.mark.parametrize(
    "members",
    [{"tools": TOOLS, "thinking": ON | {"display": "omitted"}}, {"stop_sequences": ["s.\n"]}],
)
async def test_a_stream_resumes_at_another_router_from_any_event(api, members):
    api.say(f"{THINK}Yes.\n{CALL}")
    one, two = {"x-api-key": "one"}, {"x-api-key": "two"}
    keys = {"api_keys": ("one", "two")}
    async with serve(api.spare[0], **keys) as first, serve(api.spare[1], **keys) as second:
        control = {"resumable": True, "m_max": 6}
        events = events_in(await post(first, headers=one, stream=True, sdcp=control, **members))
        whole = folded(events)
        url = f"/sdcp/requests/{whole['id']}/stream"
        cuts = [(0, "")] + [(at, mark) for at, (mark, _) in enumerate(events, 1) if mark]
        assert len(cuts) > 4 and cuts[-1][0] == len(events)
        for at, mark in cuts:
            rest = events_in(await second.http.get(url, headers=one | {"last-event-id": mark}))
            again = folded(events[:at] + rest)
            assert (gist(again), again["content"]) == (gist(whole), whole["content"])
        assert error_in(await second.http.get(url, headers=two))[0] == 404
        ahead = await second.http.get(url, headers=one | {"last-event-id": "999"})
        assert error_in(ahead)[0] == 400


RESUMABLE = {"stream": True, "sdcp": {"resumable": True}}


async def test_a_chat_completion_cannot_be_resumed_as_a_message(api):
    chat = await api.http.post("/v1/chat/completions", json=body_of(**RESUMABLE))
    session = chat.headers["x-request-id"].removeprefix("chatcmpl-")
    assert error_in(await api.http.get(f"/sdcp/requests/msg_{session}/stream"))[0] == 404


async def test_a_message_cannot_be_resumed_as_a_chat_completion(api):
    session = (await post(api, **RESUMABLE)).headers["x-request-id"].removeprefix("msg_")
    assert (await api.http.get(f"/sdcp/requests/chatcmpl-{session}/stream")).status_code == 404


async def test_a_running_message_is_found_by_its_id(api):
    api.scorer.gate.clear()
    try:
        request = {"model": api.model, "messages": QUESTION, "max_tokens": 200}
        stream = await api.anthropic.messages.create(**request, stream=True)
        url = f"/sdcp/requests/{(await anext(stream)).message.id}/sampling"
        refused = await api.http.post(url, json={})
    finally:
        api.scorer.gate.set()
    assert error_in(refused)[2] == "give at least one of temperature, top_p and top_k"
    assert [event async for event in stream][-1].type == "message_stop"
