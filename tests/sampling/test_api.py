"""The sampling parameters and a model's defaults, as a client of the API sees them."""

from dataclasses import replace

import openai
import pytest

from sdcp.frontend.completion import ServedModel
from sdcp.models import Tokenizer, describe
from tests.api.openai.test_resume import RESUMABLE, gist, parse
from tests.api.serving import Cluster, serve
from tests.support.rig import Rig, sent
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import EOS, TOKENIZER_SIZE
from tests.support.toy import ToyScorer

A, B = b"ab"
DEFAULTS = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.5}


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    return describe(tiny_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
async def cluster(tmp_path, card):
    async with Rig(tmp_path, card=card) as rig:
        router, verifier = await rig.router(), await rig.verifier(ToyScorer(vocab=TOKENIZER_SIZE))
        yield Cluster(
            rig, router.role, verifier, ServedModel(rig.target, Tokenizer.load(card.folder))
        )


async def test_min_tokens_holds_off_stop_tokens_and_stop_strings_but_not_a_grammars_end(cluster):
    async with serve(cluster) as api:
        eager = {"ignore_eos": False, "logit_bias": {EOS: 100, A: 50}, "min_tokens": 3}
        assert (await api.whole("Hi", **eager)).tokens == [A, A, A, EOS]
        for ask in (api.whole, api.streamed):
            output = await ask("Hi", logit_bias={A: 100}, stop="a", min_tokens=3)
            assert (output.text, output.finish) == ("aaa", "stop")
        form = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
        assert (await api.whole("Hi", response_format=form, **eager)).tokens == [ord("7"), EOS]


async def test_bad_words_and_allowed_tokens_shape_the_text_or_name_the_cause(cluster):
    async with serve(cluster) as api:
        two = {"allowed_token_ids": [B, A, B], "logit_bias": {A: 100}, "max_tokens": 6}
        assert (await api.whole("Hi", bad_words=[" aaa"], **two)).text == "aabaab"
        assert (await api.whole("Hi a", bad_words=["aaa"], **two)).text == "abaaba"
        for cause, request in [
            ("bans every token", {"allowed_token_ids": [A], "bad_words": ["a"]}),
            ("allowed_token_ids holds token 259", {"allowed_token_ids": [TOKENIZER_SIZE]}),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                await api.create("Hi", **request)
        request = {"ignore_eos": False, "response_format": {"type": "json_object"}}
        with pytest.raises(openai.BadRequestError, match="no token to end with"):
            await api.create("Hi", allowed_token_ids=[A], **request)
        with pytest.raises(openai.BadRequestError, match="forbids every") as refusal:
            await api.create("Hi", allowed_token_ids=[A, EOS], **request)
        assert refusal.value.param == "allowed_token_ids"


async def test_a_default_fills_only_what_is_absent_or_null_and_a_resumed_response_keeps_it(cluster):
    async def opened(api, **body):
        response = await api.http.post("/v1/completions", json={"prompt": "Hi", "seed": 1} | body)
        opening = sent(cluster.verifier, "POST", "sessions")[-1]
        return response, opening["contract"]["sampling"], opening.get("x_options")

    async with serve(cluster._replace(model=replace(cluster.model, defaults=DEFAULTS))) as api:
        neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
        assert (await opened(api, **neutral))[1:] == ({"temperature_milli": 1000, "seed": 1}, None)
        lists = {"bad_words": ["ab"], "allowed_token_ids": [A, B], "min_tokens": 5, "stop": "a"}
        lists["stream_options"] = {"include_usage": True}
        first, profile, options = await opened(api, top_p=None, min_p=None, **lists, **RESUMABLE)
        assert profile == {"temperature_milli": 600, "top_p_milli": 900, "top_k": 20, "seed": 1}
        assert (options["min_p_micro"], options["repetition_milli"]) == (10_000, 1500)
    async with serve(cluster) as api:
        again = await api.http.get(f"/sdcp/requests/{first.headers['x-request-id']}/stream")
    wanted, got = (gist([chunk for _, chunk in parse(each)]) for each in (first, again))
    assert got == wanted and "a" in wanted[0, "text"]
