"""Inputs that have broken other inference servers."""

import asyncio
import json
import shutil

import openai
import pytest
import pytest_asyncio
from safetensors.torch import load_file, save_file

from sdcp.cluster import LocalCluster, Settings
from sdcp.errors import SdcpError
from tests.api.serving import cluster_of, likeness, serve
from tests.support.tiny_models import EOS, TOKENIZER_SIZE, assert_greedy, tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = list(b"In the beginning")
CONTEXT = 512
WIDTH = TOKENIZER_SIZE + 5
M = 4
LETTERS = {str(token): 100 for token in b"abcdefghijklmnopqrstuvwxyz"}


def edit(path, change, **layout):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document, **layout))


def resize(folder, width):
    """Cuts the logits' padding, or adds rows that are as likely as any other."""
    weights = load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = weights[name].repeat(2, 1)[:width].contiguous()
    weights["lm_head.weight"][WIDTH:] *= -1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", lambda config: config.update(vocab_size=width))


def make_drafts(target, folder):
    names = ("near", "narrow", "wide", "reformatted", "short", "quitter")
    drafts = {n: likeness(target, folder / n, 0.05 + i / 1000) for i, n in enumerate(names)}
    drafts["twin"] = likeness(target, folder / "twin", 1e-6)
    resize(drafts["narrow"], TOKENIZER_SIZE)
    resize(drafts["wide"], WIDTH + 40)
    edit(drafts["reformatted"] / "tokenizer.json", lambda _: None, indent=7, sort_keys=True)
    edit(drafts["short"] / "config.json", lambda c: c.update(max_position_embeddings=32))
    weights = load_file(drafts["quitter"] / "model.safetensors")
    weights["lm_head.weight"][EOS] *= 1000  # so EOS is its choice about half the time
    save_file(weights, drafts["quitter"] / "model.safetensors", {"format": "pt"})
    return drafts


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    # Its sliding window of 12 has wrapped before the first output token.
    target = tiny_model(folder / "target", "mistral", vocab=WIDTH, context=CONTEXT)
    drafts = make_drafts(target, folder)
    async with cluster_of(target, *drafts.values()) as cluster, serve(cluster) as api:
        api.by = {name: {"drafters": [str(path)], "m_max": M} for name, path in drafts.items()}
        api.plain = (await api.whole(PROMPT, max_tokens=60, sdcp={"drafters": []})).tokens
        assert_greedy(target, PROMPT, api.plain)
        yield api


def text_of(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


def first_uses(tokens):
    return [index for index, token in enumerate(tokens) if token not in tokens[:index]]


async def test_a_stop_token_at_each_place_in_an_accepted_block(api, longest_drafts):
    places = set()
    for end in first_uses(api.plain[: 5 * (M + 1)]):
        before = await api.metrics()
        stop = {"stop_token_ids": [api.plain[end]]}
        output = await api.streamed(PROMPT, max_tokens=60, sdcp=api.by["twin"], **stop)
        after = await api.metrics()
        assert (output.tokens, output.finish) == (api.plain[: end + 1], "stop")
        assert output.text == text_of(api.plain[:end])
        assert output.usage.completion_tokens == end + 1
        accepted = output.usage.completion_tokens_details.accepted_prediction_tokens
        for name, count in (
            ("sdcp_generation_tokens_total", end + 1),
            ("sdcp_spec_decode_num_accepted_tokens_total", accepted),
        ):
            assert after(name) - before(name) == count
        block = "".join("a" if origin == "accepted" else " " for origin in output.origins[:-1])
        places.add(len(block.split(" ")[-1]))
    assert places == set(range(M + 1))


async def test_a_proposed_stop_token_that_the_target_rejects(api):
    assert EOS not in api.plain[:40]
    output = await api.whole(PROMPT, max_tokens=40, ignore_eos=False, sdcp=api.by["quitter"])
    assert (output.tokens, output.finish) == (api.plain[:40], "length")
    assert output.usage.completion_tokens_details.rejected_prediction_tokens > 0


@pytest.mark.parametrize("drafter", ["twin", "near"])
async def test_each_small_max_tokens_gives_a_prefix(api, drafter):
    for count in range(1, 2 * (M + 1) + 1):
        output = await api.whole(PROMPT, max_tokens=count, sdcp=api.by[drafter])
        assert (output.tokens, output.finish) == (api.plain[:count], "length")
        assert output.usage.completion_tokens == count


async def test_the_earlier_of_a_stop_and_max_tokens_decides(api):
    request = {"logit_bias": LETTERS, "frequency_penalty": 2, "sdcp": api.by["twin"]}
    text = (await api.whole(PROMPT, **request)).text
    for end in first_uses(text[:10]):
        for stop in ({"stop": text[end]}, {"stop_token_ids": [ord(text[end])]}):
            for count in (max(end, 1), end + 1, end + 2):
                output = await api.whole(PROMPT, max_tokens=count, **stop, **request)
                assert output.text == text[:end]
                assert output.finish == ("stop" if count > end else "length")
                assert output.usage.completion_tokens == min(count, end + 1)


@pytest.mark.parametrize("drafter", ["near", "narrow", "wide", "reformatted"])
async def test_padding_formatting_and_rejections_past_the_window(api, drafter):
    sampled = {"max_tokens": 60, "temperature": 1, "seed": 9}
    alone = await api.whole(PROMPT, sdcp={"drafters": []}, **sampled)
    for request, expected in (({"max_tokens": 60}, api.plain), (sampled, alone.tokens)):
        output = await api.whole(PROMPT, sdcp=api.by[drafter], **request)
        assert output.tokens == expected
        assert "accepted" in output.origins
        assert output.usage.completion_tokens_details.rejected_prediction_tokens > 0
    output = await api.whole(
        PROMPT, max_tokens=60, temperature=1, sdcp=api.by[drafter] | {"rule": 2}
    )
    assert len(output.tokens) == 60 and max(output.tokens) < WIDTH and "accepted" in output.origins


async def test_different_tokenizers_are_refused_at_start_up(api, tmp_path):
    other = shutil.copytree(api.model, tmp_path / "other")
    edit(other / "tokenizer.json", lambda file: file["model"]["vocab"].update(a=98, b=97))
    with pytest.raises(SdcpError) as refusal:
        async with LocalCluster(Settings(target=api.model, draft=(str(other),))):
            pass
    assert api.model in str(refusal.value) and str(other) in str(refusal.value)


@pytest.mark.parametrize("room", [1, 2, M, M + 3])
async def test_generation_reaches_the_last_context_position(api, room):
    prompt = (PROMPT * CONTEXT)[: CONTEXT - room]
    for max_tokens in (10**12, None):
        output = await api.whole(prompt, max_tokens=max_tokens, sdcp=api.by["twin"])
        assert (len(output.tokens), output.finish) == (room, "length")
        assert_greedy(api.model, prompt, output.tokens)


async def test_a_prompt_that_fills_the_context_is_refused(api):
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT)) as refusal:
        await api.whole([1] * CONTEXT)
    assert refusal.value.code == "context_length_exceeded"


async def test_the_target_carries_on_past_the_drafters_context(api):
    output = await api.whole(PROMPT, max_tokens=60, sdcp=api.by["short"])
    assert output.tokens == api.plain
    assert "accepted" in output.origins and set(output.origins[40:]) == {"self_decoded"}


async def test_characters_split_over_tokens_stream_whole(api):
    two_bytes = {str(token): 100 for token in (*range(0xC3, 0xD0), *range(0xA0, 0xB0))}
    request = {"max_tokens": 61, "logit_bias": two_bytes, "sdcp": api.by["near"]}
    whole, streamed = await api.whole(PROMPT, **request), await api.streamed(PROMPT, **request)
    assert whole.text == streamed.text == text_of(whole.tokens)
    assert set(whole.text) - {"\ufffd"}


@pytest.mark.parametrize("drafter", ["twin", "near"])
async def test_no_part_of_a_stop_string_leaks(api, drafter):
    request = {"logit_bias": LETTERS, "frequency_penalty": 2, "sdcp": api.by[drafter]}
    text = (await api.whole(PROMPT, max_tokens=30, **request)).text
    for start in range(2 * (M + 1)):
        stop = text[start : start + 3]
        end = text.index(stop)
        stops = [stop, text[:2] + "!"]  # the second is held back, and then let go
        for read in (api.whole, api.streamed):
            output = await read(PROMPT, max_tokens=400, stop=stops, **request)
            assert (output.text, output.finish) == (text[:end], "stop")
            assert output.usage.completion_tokens == end + 3
            accepted = output.usage.completion_tokens_details.accepted_prediction_tokens
            assert accepted == output.origins.count("accepted")
    cut_short = await api.streamed(PROMPT, max_tokens=6, stop=text[4:8], **request)
    assert (cut_short.text, cut_short.finish) == (text[:6], "length")


@pytest.mark.parametrize("rule", [None, 2, 192])
@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0.0001}, {"temperature": 1, "top_p": 0.0001}],
    ids=["cold", "top_p"],
)
async def test_vanishing_temperature_and_top_p_are_greedy(api, sampling, rule):
    output = await api.whole(
        PROMPT, max_tokens=30, sdcp=api.by["near"] | {"rule": rule}, **sampling
    )
    assert output.tokens == api.plain[:30]


async def test_top_k_above_the_vocabulary_is_off(api):
    outputs = [await api.whole(PROMPT, temperature=1, seed=2, top_k=k) for k in (0, 999, 10**30)]
    assert outputs[0].tokens == outputs[1].tokens == outputs[2].tokens


async def test_requests_in_one_batch_do_not_affect_each_other(api):
    def run(**request):
        return api.whole(PROMPT, max_tokens=60, **request)

    solo = await run(temperature=1, seed=11)
    greedy, seeded, first, second = await asyncio.gather(
        run(), run(temperature=1, seed=11), run(temperature=1), run(temperature=1)
    )
    assert (greedy.tokens, seeded.tokens) == (api.plain, solo.tokens)
    assert first.tokens != second.tokens


async def test_bad_tokens_and_empty_prompts_leave_their_batch_unharmed(api):
    bad = [
        *(api.whole(prompt) for prompt in ("", [], [[]], [""], [WIDTH], [-1], [1, 2**70])),
        api.whole([PROMPT, [WIDTH]], max_tokens=400),
        api.whole(PROMPT, stop_token_ids=[WIDTH]),
        api.whole(PROMPT, logit_bias={str(WIDTH): 1}),
    ]
    good = api.whole(PROMPT, max_tokens=60)
    output, *refusals = await asyncio.gather(good, *bad, return_exceptions=True)
    assert output.tokens == api.plain
    assert [type(refusal) for refusal in refusals] == [openai.BadRequestError] * len(bad)
    await api.idle()
