"""The routes as the official client sees them."""

import json
from collections import Counter

import numpy as np
import openai
import pytest
import pytest_asyncio
from scipy.special import log_softmax

from tests.api.serving import cluster_of, likeness, serve
from tests.support.tiny_models import EOS, NEAR_TIE, assert_greedy, reference_logits, tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = list(b"Once upon a time")
HELLO = [{"role": "user", "content": "Hello"}]
HELLO_TOKENS = [257, *b"user\nHello", EOS, 257, *b"assistant\n"]
ALONE = {"drafters": []}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    target = tiny_model(folder / "target", context=4096)
    drafts = likeness(target, folder / "near"), tiny_model(folder / "far", seed=5, context=4096)
    async with cluster_of(target, *drafts) as cluster, serve(cluster) as api:
        api.near, api.far = ({"drafters": [str(draft)]} for draft in drafts)
        yield api


def chat(api, messages=HELLO, **request):
    request = {"temperature": 0, "max_tokens": 24, "model": api.model, **request}
    return api.client.chat.completions.create(messages=messages, **request)


def ids(choice):
    return [token["id"] for token in choice.sdcp["tokens"]]


async def test_chat_applies_the_template_and_follows_the_target(api):
    reply = await chat(api, extra_body={"sdcp": {"tokens": True}})
    [choice] = reply.choices
    assert_greedy(api.model, HELLO_TOKENS, ids(choice))
    assert choice.message.content == bytes(t for t in ids(choice) if t < 256).decode(
        errors="replace"
    )
    assert (reply.object, reply.model) == ("chat.completion", api.model)
    assert reply.id == f"chatcmpl-{choice.sdcp['session']}"
    assert reply.usage.prompt_tokens == len(HELLO_TOKENS)
    assert reply.usage.total_tokens == len(HELLO_TOKENS) + len(ids(choice))
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())


async def test_a_chat_stream_joins_to_the_whole_reply(api):
    whole = await chat(api)
    stream = await chat(api, stream=True, stream_options={"include_usage": True})
    *events, last = [event async for event in stream]
    assert events[0].choices[0].delta.role == "assistant"
    assert "".join(e.choices[0].delta.content for e in events) == whole.choices[0].message.content
    reasons = [event.choices[0].finish_reason for event in events]
    assert reasons == [None] * (len(events) - 1) + [whole.choices[0].finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {event.id for event in events} == {last.id}
    for event in [*events, last]:
        openai.types.chat.ChatCompletionChunk.model_validate(event.to_dict())


async def test_a_stream_is_server_sent_events_ending_in_done(api):
    response = await api.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    assert all("usage" not in json.loads(event.removeprefix("data: ")) for event in events)


async def test_the_clients_stream_helper_assembles_choices_and_logprobs(api):
    request = {"model": api.model, "messages": HELLO, "max_tokens": 12, "n": 2, "seed": 3}
    whole = await api.client.chat.completions.create(**request, logprobs=True)
    async with api.client.chat.completions.stream(**request, logprobs=True) as stream:
        async for _ in stream:
            pass
        joined = stream.current_completion_snapshot
    for ours, theirs in zip(whole.choices, joined.choices, strict=True):
        assert ours.message.content == theirs.message.content
        assert ours.logprobs.content == theirs.logprobs.content


async def test_text_parts_the_developer_role_and_echoed_replies_are_read(api):
    echoed = (await chat(api)).choices[0].message
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    given = [{"role": "developer", "content": parts}, echoed.model_dump(), *HELLO]
    plain = [
        {"role": "system", "content": "one\ntwo"},
        {"role": "assistant", "content": echoed.content},
        *HELLO,
    ]
    first, second = await chat(api, given), await chat(api, plain)
    assert first.choices[0].message == second.choices[0].message
    assert first.usage.prompt_tokens == second.usage.prompt_tokens


async def test_the_models_own_stop_token_ends_a_reply_unless_ignored(api):
    bias = {"logit_bias": {str(EOS): 100}}
    reply = await chat(api, **bias)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "stop")
    assert reply.usage.completion_tokens == 1
    reply = await chat(api, **bias, max_completion_tokens=5, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "length")


async def test_each_form_of_prompt(api):
    one, two = [(await api.whole(text)).tokens for text in ("one", "two")]
    assert len(one) == 16
    assert (await api.whole(list(b"one"))).tokens == one
    for prompts in (["one", "two"], [list(b"one"), list(b"two")]):
        reply = await api.create(prompts, n=2)
        assert [(c.index, ids(c)) for c in reply.choices] == list(enumerate([one, one, two, two]))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 64)


@pytest.mark.parametrize("seed", [0, -5, 2**63 - 1])
async def test_a_seed_fixes_every_choice_whatever_the_drafter(api, seed):
    request = {"temperature": 1, "seed": seed, "top_k": -1}
    drafted = [ids(c) for c in (await api.create(PROMPT, n=3, sdcp=api.near, **request)).choices]
    alone = [ids(c) for c in (await api.create(PROMPT, n=3, sdcp=ALONE, **request)).choices]
    assert drafted == alone
    assert len(set(map(tuple, drafted))) == 3
    assert (await api.whole(PROMPT, **request)).tokens == drafted[0]


async def test_top_k_and_top_p_bound_the_sample(api):
    for limit in ({"top_k": 3}, {"top_p": 0.5}):
        output = await api.whole(PROMPT, max_tokens=60, temperature=1, seed=1, **limit)
        ranks = []
        for token, row in zip(output.tokens, rows_behind(api, PROMPT, output.tokens), strict=True):
            likelier = np.exp(log_softmax(row))[row > row[token]]
            ranks.append(len(likelier))
            assert len(likelier) < limit.get("top_k", 999) and likelier.sum() < limit.get(
                "top_p", 2
            )
        assert max(ranks) > 0


def rows_behind(api, prompt, tokens):
    return reference_logits(api.model, [*prompt, *tokens[:-1]])[len(prompt) - 1 :].copy()


ADJUSTMENTS = [
    {"presence_penalty": 2},
    {"frequency_penalty": 1.5},
    {"presence_penalty": -1.25, "frequency_penalty": -0.25},
    {"logit_bias": {str(token): -100 if token % 2 else 1.5 for token in range(128)}},
]


@pytest.mark.parametrize("adjustment", ADJUSTMENTS, ids=lambda a: "+".join(a))
async def test_penalties_and_bias_are_exact_under_speculation(api, adjustment):
    output = await api.whole(PROMPT, max_tokens=80, sdcp=api.near, **adjustment)
    assert {"accepted", "correction"} <= set(output.origins)
    rows = rows_behind(api, PROMPT, output.tokens)
    assert output.tokens != rows.argmax(axis=1).tolist()
    for index, (token, row) in enumerate(zip(output.tokens, rows, strict=True)):
        for seen, times in Counter(output.tokens[:index]).items():
            row[seen] -= adjustment.get("presence_penalty", 0)
            row[seen] -= adjustment.get("frequency_penalty", 0) * times
        for biased, bias in adjustment.get("logit_bias", {}).items():
            row[int(biased)] += bias
        assert row.max() - row[token] <= NEAR_TIE, index

    sampled = {"max_tokens": 60, "temperature": 0.8, "seed": 4, **adjustment}
    drafted = await api.whole(PROMPT, sdcp=api.near, **sampled)
    assert "accepted" in drafted.origins
    assert drafted.tokens == (await api.whole(PROMPT, sdcp=ALONE, **sampled)).tokens


@pytest.mark.parametrize("rule", [1, 2, 192])
async def test_chat_logprobs_are_the_targets(api, rule):
    reply = await chat(
        api,
        max_tokens=40,
        temperature=0 if rule == 1 else 0.7,
        logprobs=True,
        top_logprobs=3,
        extra_body={"ignore_eos": True, "sdcp": {"tokens": True, "rule": rule, **api.near}},
    )
    [choice] = reply.choices
    assert choice.sdcp["rule"] == rule and choice.sdcp["accepted"] > 0
    rows = log_softmax(rows_behind(api, HELLO_TOKENS, ids(choice)), axis=1)
    shown = [(token, row) for token, row in zip(ids(choice), rows, strict=True) if token < 256]
    for (token, row), entry in zip(shown, choice.logprobs.content, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=NEAR_TIE)
        best = sorted(row, reverse=True)[:3]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best, abs=NEAR_TIE)
        assert entry.bytes == [token]


async def test_text_logprobs_keep_parts_of_characters_apart(api):
    [choice] = (await api.create(PROMPT, max_tokens=30, logprobs=5, sdcp=api.near)).choices
    rows = log_softmax(rows_behind(api, PROMPT, ids(choice)), axis=1)
    logprobs = choice.logprobs
    assert logprobs.token_logprobs == pytest.approx(rows.max(axis=1), abs=NEAR_TIE)
    assert [len(top) for top in logprobs.top_logprobs] == [5] * 30
    assert [next(iter(top)) for top in logprobs.top_logprobs] == logprobs.tokens
    letters = {str(token): 100 for token in b"abc"}
    [choice] = (await api.create(PROMPT, max_tokens=6, logprobs=0, logit_bias=letters)).choices
    assert choice.logprobs.tokens == list(choice.text)
    assert choice.logprobs.text_offset == list(range(6))


async def test_only_requests_with_one_salt_share_a_prompt(api):
    async def is_cached(salt):
        usage = (await api.whole("salt" * 30, max_tokens=1, cache_salt=salt)).usage
        return usage.prompt_tokens_details.cached_tokens > 0

    assert [await is_cached(salt) for salt in ("a", "b", None, "a")] == [False, False, False, True]


async def test_the_sdcp_member_steers_speculation(api, longest_drafts):
    async def run(**control):
        [choice] = (await api.create(PROMPT, max_tokens=60, sdcp=control)).choices
        return choice.sdcp

    near, far, alone = await run(**api.near), await run(**api.far), await run(drafters="none")
    assert near["accepted"] > 20 > far["accepted"] and far["drafted"] > 0
    assert (alone["rounds"], alone["drafted"]) == (60, 0)
    short = await run(**api.near, m_max=1)
    assert 0 < short["drafted"] <= short["rounds"] and near["drafted"] > 2 * near["rounds"]
    with pytest.raises(openai.InternalServerError) as failure:
        await run(**api.far, ladder=["fail"])
    assert failure.value.code == "generation_failed"


async def test_usage_counts_accepted_and_rejected_draft_tokens(api):
    before = await api.metrics()
    output = await api.streamed(PROMPT, max_tokens=60, sdcp=api.near)
    after = await api.metrics()
    details = output.usage.completion_tokens_details
    accepted, drafted = (
        after(name) - before(name)
        for name in (f"sdcp_spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft"))
    )
    assert details.accepted_prediction_tokens == output.origins.count("accepted") == accepted
    assert details.rejected_prediction_tokens == drafted - accepted > 0


async def test_a_failure_in_mid_stream_is_an_error_event(api):
    control = {**api.far, "ladder": ["fail"]}
    stream = await api.create(PROMPT, max_tokens=200, stream=True, sdcp=control)
    tokens = []
    with pytest.raises(openai.APIError) as failure:
        async for event in stream:
            tokens += ids(event.choices[0])
    assert failure.value.code == "generation_failed"
    assert_greedy(api.model, PROMPT, tokens)


async def test_models_are_listed_and_may_be_omitted(api):
    [model] = (await api.client.models.list()).data
    assert (model.id, model.max_model_len) == (api.model, 4096)
    assert await api.client.models.retrieve(api.model) == model
    assert (await api.http.post("/v1/completions", json={"prompt": "a"})).json()[
        "model"
    ] == api.model
    for request in (chat(api, model="gpt-4o"), api.client.models.retrieve("gpt-4o")):
        with pytest.raises(openai.NotFoundError, match="gpt-4o") as refusal:
            await request
        assert refusal.value.code == "model_not_found"


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
REFUSED = [
    ("functions", {"functions": [{"name": "f"}]}),
    ("tool_choice", {"tool_choice": "required"}),
    ("response_format", {"response_format": {"type": "yaml"}}),
    ("echo", {"echo": True}),
    ("suffix", {"suffix": "end"}),
    ("best_of", {"best_of": 2}),
    ("min_p", {"min_p": 1.05}),
    ("repetition_penalty", {"repetition_penalty": 0}),
    ("repeat_penalty", {"repeat_penalty": 1.1}),
    ("min_tokens", {"min_tokens": 9, "max_tokens": 8}),
    ("bad_words", {"bad_words": [""]}),
    ("bad_words[0]", {"bad_words": [[1]]}),
    ("allowed_token_ids", {"allowed_token_ids": []}),
    ("allowed_token_ids", {"allowed_token_ids": [1, 10**6]}),
    ("top_k", {"top_k": 1.5}),
    ("cache_salt", {"cache_salt": "a" * 1025}),
    ("truncate_prompt_tokens", {"truncate_prompt_tokens": 0}),
    ("prompt_logprobs", {"prompt_logprobs": 21}),
    ("prompt_logprobs", {"prompt_logprobs": 1, "stream": True}),
    ("temprature", {"temprature": 0}),
    ("messages[0].content[0].image_url", {"messages": [{"role": "user", "content": [IMAGE]}]}),
    ("messages[0].role", {"messages": [{"role": "robot", "content": "4"}]}),
    ("messages[0].content", {"messages": [{"role": "user"}]}),
    ("messages[0]", {"messages": ["Hello"]}),
    ("messages", {"messages": []}),
    ("temperature", {"temperature": "0.5"}),
    ("top_p", {"top_p": 2}),
    ("max_tokens", {"max_tokens": -2}),
    ("max_completion_tokens", {"max_completion_tokens": 0}),
    ("n", {"n": 0}),
    ("n", {"n": 129}),
    ("stop[1]", {"stop": ["a", 1]}),
    ("top_logprobs", {"top_logprobs": 2}),
    ("top_logprobs", {"logprobs": True, "top_logprobs": 21}),
    ("logit_bias", {"logit_bias": {"the": 1}}),
    ("logit_bias", {"logit_bias": {"1": "up"}}),
    ("sdcp.m_max", {"sdcp": {"m_max": 65}}),
    ("sdcp.rule", {"sdcp": {"rule": "best"}}),
    ("sdcp.ladder[0]", {"sdcp": {"ladder": ["finish"]}}),
    ("sdcp.drafter", {"sdcp": {"drafter": "a"}}),
]


@pytest.mark.parametrize(("name", "body"), REFUSED, ids=[name for name, _ in REFUSED])
async def test_what_cannot_be_honoured_is_refused_by_name(api, name, body):
    with pytest.raises(openai.BadRequestError) as refusal:
        await chat(api, extra_body=body)
    assert (refusal.value.param, refusal.value.type) == (name, "invalid_request_error")
    assert refusal.value.body["message"].startswith(f"{name} ")


@pytest.mark.parametrize(
    ("cause", "body"),
    [
        ("no drafter runs 'other'", {"sdcp": {"drafters": ["other"]}}),
        ("rule 7 is not available", {"sdcp": {"rule": 7}}),
        ("needs a temperature of 0", {"sdcp": {"rule": "greedy"}, "temperature": 1}),
    ],
)
async def test_what_the_cluster_cannot_do_is_refused(api, cause, body):
    with pytest.raises(openai.BadRequestError, match=cause):
        await chat(api, stream=True, extra_body=body)


async def test_neutral_and_harmless_parameters_change_nothing(api):
    body = {
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "echo": False,
        "best_of": 1,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "top_logprobs": 0,
        "n": 1,
        "user": "u",
        "metadata": {"a": "b"},
        "store": True,
        "parallel_tool_calls": True,
        **dict.fromkeys(["stop", "seed", "suffix", "audio", "logit_bias", "top_p", "logprobs"]),
    }
    reply = await chat(api, extra_body=body)
    assert reply.choices[0].message == (await chat(api)).choices[0].message


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff{", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "the body must be a JSON object"),
        (b"{}", "prompt is required"),
        (b'{"prompt": [1.5]}', "prompt must be"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature needs a number"),
        (b'{"prompt": "\\ud800"}', "lone surrogate"),
        (b'{"prompt": "a", "\\ud800": 1}', "is not supported"),
    ],
    ids=range(9),
)
async def test_a_malformed_body_is_a_400(api, body, cause):
    headers = {"content-type": "application/json"}
    response = await api.http.post("/v1/completions", content=body, headers=headers)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


async def test_unknown_routes_and_methods_have_the_error_shape(api):
    for path, status in (("/v1/embeddings", 404), ("/v1/completions", 405)):
        response = await api.http.get(path)
        assert response.status_code == status
        assert path in response.json()["error"]["message"]
