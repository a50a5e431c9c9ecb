"""A request's prediction, through router, drafter and verifier."""

import pytest

from sdcp.frontend.completion import Completion, ServedModel
from sdcp.frontend.params import Params
from sdcp.models import Tokenizer
from sdcp.protocol import origins
from sdcp.protocol.codes import Feature
from sdcp.router.request import Speculation
from tests.support import json_toy
from tests.support.rig import Rig, read, sent
from tests.support.schemas import DIGIT, WORD, array, as_format, closed
from tests.support.toy import ToyScorer

PROMPT = [3, 1, 4, 1, 5]
GREEDY = ToyScorer().greedy(PROMPT, 200)


def edited(tokens):
    return [*tokens[:30], 9, 9, 9, *tokens[30:60], *tokens[72:]]


async def start(rig, source="suffix", **options):
    await rig.router(always_speculate=False)
    await rig.verifier(ToyScorer())
    return await rig.drafter(source, **options)


async def drafted(rig, **request):
    """The output, and the share of it that came from proposals."""
    chunks = [chunk async for chunk in await rig.generate(PROMPT, **request)]
    marks = [origin for chunk in chunks for origin in chunk.origins]
    tokens = [token for chunk in chunks for token in chunk.tokens]
    return tokens, marks.count(origins.ACCEPTED) / len(tokens)


@pytest.mark.parametrize("model", [None, ToyScorer(sign=-1), ToyScorer(context=4)], ids=range(3))
async def test_most_of_the_output_comes_from_an_edited_prediction(tmp_path, model):
    async with Rig(tmp_path) as rig:
        drafter = await start(rig, model or "suffix", suffix=False)
        tokens, share = await drafted(rig, max_tokens=200, prediction=edited(GREEDY))
        assert tokens == GREEDY and share > 0.65
        assert drafter.metric("sdcp_accepted_share") == 0


async def test_a_sampled_output_is_the_same_with_a_right_and_a_wrong_prediction(tmp_path):
    async with Rig(tmp_path) as rig:
        await start(rig)
        request = {"max_tokens": 100, "sampling": {"temperature_milli": 1000, "seed": 5}}
        alone = await rig.tokens(PROMPT, speculation=Speculation(drafters=()), **request)
        tokens, share = await drafted(rig, prediction=alone, **request)
        assert tokens == alone and share > 0.65
        assert await rig.tokens(PROMPT, prediction=GREEDY, **request) == alone


@pytest.mark.parametrize("sparse_top", [0, 64])
async def test_rule_2_takes_a_prediction_with_either_kind_of_rows(tmp_path, sparse_top):
    async with Rig(tmp_path) as rig:
        await start(rig, sparse_top=sparse_top)
        request = {"sampling": {"top_k": 1}, "speculation": Speculation(rule=2)}
        tokens, share = await drafted(rig, max_tokens=200, prediction=edited(GREEDY), **request)
        assert tokens == GREEDY and share > 0.65


async def test_a_prediction_is_followed_under_a_grammar_even_if_it_breaks_it(tmp_path):
    (folder := tmp_path / "model").mkdir()
    async with Rig(tmp_path, card=json_toy.card(folder)) as rig:
        router = (await rig.router()).role
        verifier = await rig.verifier(json_toy.scorer())
        await rig.drafter("suffix")
        model = ServedModel(rig.target, Tokenizer.load(folder))
        shape = as_format(array(closed(number=DIGIT, name=WORD), 4, 4))

        async def complete(prediction):
            params = Params(max_tokens=400, response_format=shape, prediction=prediction)
            before = verifier.metric("sdcp_spec_decode_num_drafts_total")
            done = await (await Completion.start(router, model, PROMPT, params)).wait()
            return done.token_ids, verifier.metric("sdcp_spec_decode_num_drafts_total") - before

        tokens, rounds = await complete("")
        again, fewer = await complete([*tokens[:10], *model.tokenizer.encode("}}}"), *tokens[10:]])
        assert again == tokens and fewer < rounds / 3


async def test_another_drafter_takes_the_prediction_up_in_mid_output(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.router()
        verifier = await rig.verifier(ToyScorer(delay_s=0.01))
        drafters = [await rig.drafter("suffix"), await rig.drafter("suffix")]

        async def kill():
            drafters.sort(key=lambda drafter: drafter.metric("sdcp_sessions"))
            await drafters[1].kill()

        generation = await rig.generate(
            PROMPT, max_tokens=200, prediction=GREEDY, speculation=Speculation(m_max=8)
        )
        assert await read(generation, {20: kill}) == GREEDY
        [assignment] = sent(drafters[0], "POST", "assignments")
        assert assignment["committed"] >= 20 and assignment["x_prediction"] == GREEDY
        assert verifier.metric("sdcp_spec_decode_num_accepted_tokens_total") > 150


async def test_a_drafter_with_a_function_does_not_offer_to_follow_a_prediction(tmp_path):
    async with Rig(tmp_path) as rig:
        drafter = await start(rig, lambda tokens, limit: [1])
        assert not rig.router_node.role.registry.instances[drafter.uri].has(Feature.PREDICTION)
