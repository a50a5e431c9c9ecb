"""`echo`, `prompt_logprobs` and `max_tokens: 0`, against the toy model's own logits."""

import numpy as np
import pytest
from scipy.special import log_softmax

from sdcp.api.openai import replies
from sdcp.api.openai import tokens as token_routes
from sdcp.frontend.completion import Completion
from sdcp.frontend.params import BadParameter, Params
from sdcp.frontend.prepare import Preparer
from sdcp.frontend.request import Request
from sdcp.llm import Result
from tests.api.openai.calls import LETTERS, check_stream, post, reply

pytestmark = pytest.mark.asyncio(loop_scope="module")


def rows(api, tokens):
    """The logprobs at each token after the first."""
    return log_softmax([api.scorer.logits(tokens[:at]) for at in range(1, len(tokens))], axis=1)


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_an_echo_scores_each_prompt(toy_api, max_tokens):
    members = {"prompt": ["aé<|start|>b", [99]], "echo": True, "logprobs": 1, **LETTERS}
    whole = await check_stream(toy_api, **members, n=2, max_tokens=max_tokens)
    cases = [("aé<|start|>b", [*"aé".encode(), 257, 98], [0, 1, 1, 2, 11]), ("c", [99], [0])]
    assert len(whole) == 4
    for index, choice in whole.items():
        text, prompt, offsets = cases[index // 2]
        assert choice["text"].startswith(text) and len(choice["text"]) == len(text) + max_tokens
        assert choice["text_offset"] == [*offsets, *range(len(text), len(choice["text"]))]
        tokens = [*prompt, *choice["text"].removeprefix(text).encode()]
        assert choice["token_logprobs"][0] is choice["top_logprobs"][0] is None
        assert (choice["finish"], len(choice["tokens"])) == ("length", len(tokens))
        for at, row in enumerate(rows(toy_api, tokens) if tokens[1:] else (), 1):
            assert choice["token_logprobs"][at] == pytest.approx(row[tokens[at]], abs=1e-4)
            assert max(choice["top_logprobs"][at].values()) == pytest.approx(row.max(), abs=1e-4)


async def test_an_echo_needs_no_logprobs(toy_api):
    whole = await check_stream(toy_api, prompt="ab", echo=True, max_tokens=1, guided_choice=["c"])
    assert whole == {0: {"text": "abc", "finish": "length"}}


@pytest.mark.parametrize("members", [{"prompt": "abc"}, {}])
async def test_prompt_logprobs_have_ranks(toy_api, members):
    answer = await reply(toy_api, **members, prompt_logprobs=2, return_token_ids=True)
    holder = answer["choices"][0] if members else answer
    tokens, (first, *entries) = holder["prompt_token_ids"], holder["prompt_logprobs"]
    assert first is None
    for token, entry, row in zip(tokens[1:], entries, rows(toy_api, tokens), strict=True):
        order = [*np.argsort(-row)]
        assert {*map(int, entry)} == {token, *order[:2]}
        for key, value in entry.items():
            assert value["logprob"] == pytest.approx(row[int(key)], abs=1e-4)
            assert value["rank"] == order.index(int(key)) + 1
        assert token > 127 or entry[str(token)]["decoded_token"] == chr(token)


async def test_a_prompt_with_many_scores_comes_in_chunks(toy_api, monkeypatch):
    monkeypatch.setattr(replies, "_AT_ONCE", 1000)
    members = {"prompt": "a" * 511, "echo": True, "logprobs": 1}
    response = await post(toy_api, **members, max_tokens=0)
    assert len(response.json()["choices"][0]["logprobs"]["tokens"]) == 511
    assert "content-length" not in response.headers


async def test_a_prompt_that_is_only_scored_may_fill_the_context(toy_api):
    context = (await toy_api.client.models.list()).data[0].max_model_len
    members = {"echo": True, "logprobs": 0, "prompt": "a" * context}
    [choice] = (await post(toy_api, **members, max_tokens=0)).json()["choices"]
    assert len(choice["logprobs"]["token_logprobs"]) == context
    for more in ({"max_tokens": 1}, {"max_tokens": 0, "prompt": "a" * (context + 1)}):
        refusal = await toy_api.http.post("/v1/completions", json=members | more)
        assert refusal.json()["error"]["code"] == "context_length_exceeded"


async def test_scores_and_predictions_count_in_a_replys_memory(toy_api):
    preparer = Preparer(toy_api.cluster.router, [toy_api.cluster.model], 1, reply_bytes=2000)

    def prepare(**members):
        return preparer.prepare(lambda: Request(["a" * 100], Params(max_tokens=0, **members)))

    assert len((await prepare(prediction="b" * 100)).params.prediction) == 25
    with pytest.raises(BadParameter, match="prompt may have at most 20 tokens to score"):
        await prepare(prompt_logprobs=0)
    with pytest.raises(BadParameter, match="prediction holds token 100000"):
        await prepare(prediction=[100_000])
    preparer.close()


async def test_the_librarys_result_has_the_prompts_logprobs(toy_api):
    cluster, params = toy_api.cluster, Params(max_tokens=0, prompt_logprobs=0)
    with await Completion.start(cluster.router, cluster.model, [1, 2, 3], params) as completion:
        result = Result.of(await completion.wait())
    assert (result.token_ids, result.finish_reason) == ([], "length")
    assert [each.token for each in result.prompt_logprobs] == [2, 3]
    wanted = rows(toy_api, [1, 2, 3])[[0, 1], [2, 3]]
    assert [each.logprob for each in result.prompt_logprobs] == pytest.approx(wanted, abs=1e-4)


async def test_text_that_is_made_of_tokens_has_a_limit(toy_api, monkeypatch):
    monkeypatch.setattr(replies, "MAX_SPELT_BYTES", 17)
    monkeypatch.setattr(token_routes, "MAX_SPELT_BYTES", 17)
    assert (await reply(toy_api, prompt=[257], echo=1, max_tokens=0))["choices"][0]["text"]
    for path, body in (
        ("/v1/completions", {"prompt": [257], "echo": True, "n": 2}),
        ("/detokenize", {"tokens": [257, 257]}),
    ):
        assert "at most 17 bytes" in (await toy_api.http.post(path, json=body)).text


async def test_truncation_leaves_no_room_where_nothing_is_generated(toy_api):
    answer = await reply(toy_api, prompt="a" * 600, truncate_prompt_tokens=-1, max_tokens=0)
    assert answer["usage"]["prompt_tokens"] == 512


async def test_a_stop_token_that_is_shown_has_its_logprob(toy_api):
    half = {"allowed_token_ids": [0xC3], "stop_token_ids": [0xC3]}
    answer = await reply(toy_api, **half, logprobs=True, include_stop_str_in_output=True)
    assert [each["token"] for each in answer["choices"][0]["logprobs"]["content"]] == ["\ufffd"]
