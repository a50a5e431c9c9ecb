"""Constrained sessions on real roles, with the toy model."""

import asyncio
import json
import threading

import jsonschema
import numpy as np
import pytest

from sdcp.frontend.completion import Completion, ServedModel
from sdcp.frontend.params import Params
from sdcp.grammar.compiler import GrammarTokenizer
from sdcp.router.request import BadRequest, GenerationFailed, Speculation
from tests.support.cache import until
from tests.support.json_toy import VOCAB, scorer
from tests.support.rig import Rig, sent
from tests.support.schemas import DIGIT, FLAG, WORD, array, as_format, closed

PROMPT = [5, 6, 7]
RECORDS = array(closed(identifier=DIGIT, description=WORD, available=FLAG), 3, 3)
ALONE = Speculation(drafters=())


@pytest.fixture
async def rig(tmp_path, json_card, tokenizer, grammar_tokenizer):
    async with Rig(tmp_path, card=json_card) as rig:
        await rig.router()
        rig.tokenizer = tokenizer
        yield rig


async def start(rig, schema=RECORDS, router=None, note=None, **params):
    if schema is not None:
        params["response_format"] = as_format(schema)
    model, params = ServedModel(rig.target, rig.tokenizer), Params(**{"max_tokens": 600, **params})
    router = router or rig.router_node.role
    return await Completion.start(router, model, PROMPT, params, note=note)


async def complete(rig, schema=RECORDS, **params):
    done = await (await start(rig, schema, **params)).wait()
    if schema is not None:
        assert done.finish_reason == "stop"
        jsonschema.validate(json.loads(done.text), schema)
    return done


@pytest.mark.parametrize(
    "sampling",
    [pytest.param({}, marks=pytest.mark.full), {"temperature": 0.9, "top_k": 20, "seed": 3}],
)
async def test_no_kind_of_drafter_changes_the_output(rig, sampling):
    await rig.verifier(scorer())
    await rig.drafter(scorer(noise=1), "model", suffix=False)
    await rig.drafter(scorer(noise=1, vocab=200), "narrow")
    await rig.drafter("suffix")
    rig.grammar_tokenizer = None  # this one is told of no grammar, and proposes what none allows
    deaf = await rig.drafter(lambda seen, limit: [0, VOCAB - 1, 1, 70][len(seen) % 4 :], "deaf")
    alone = await complete(rig, speculation=ALONE, **sampling)
    for name in ("model", "narrow", "suffix", "deaf"):
        drafted = await complete(rig, speculation=Speculation((name,)), **sampling)
        assert drafted.token_ids == alone.token_ids
        assert drafted.tally.drafted > 0
        assert name == "deaf" or drafted.tally.accepted > len(alone.token_ids) / 3
    assignments = sent(deaf, "POST", "assignments")
    assert assignments and not any("x_options" in each for each in assignments)


@pytest.mark.parametrize("sparse_top", [0, 8])
async def test_rule_2_takes_forced_and_sampled_tokens_in_one_proposal(rig, sparse_top):
    await rig.verifier(scorer())
    await rig.drafter(scorer(), suffix=False, sparse_top=sparse_top)
    done = await complete(rig, temperature=1.0, top_k=8, speculation=Speculation(rule=2))
    assert done.tally.accepted == done.tally.drafted > len(done.token_ids) / 2


async def test_forced_tokens_are_proposed_without_a_pass_of_the_draft_model(rig):
    await rig.verifier(scorer())
    await rig.drafter(draft := scorer(sign=-1), suffix=False)
    draft.passes.clear()  # of its check at the start
    done = await complete(rig, {"const": RECORDS})
    assert done.tally.accepted == done.tally.drafted > 40
    assert draft.passes == []


async def test_bias_and_penalties_choose_only_among_what_is_allowed(rig, tokenizer):
    await rig.verifier(scorer())
    await rig.drafter(scorer(noise=1))
    (seven,), (brace,) = tokenizer.encode("7"), tokenizer.encode("{")
    bias = {seven: 50, brace: 100, 0: 100, VOCAB - 1: 100}
    asked = {"logit_bias": bias, "frequency_penalty": 1.0, "logprobs": 1}
    done = await complete(rig, {"type": "string", "pattern": "^[0-9]{3}$"}, **asked)
    assert done.text == '"777"'
    raw = scorer().logits(PROMPT)  # logprobs are the model's own
    assert done.logprobs[0].top[0][0] == raw.argmax()
    assert done.logprobs[0].logprob == pytest.approx(
        raw[done.token_ids[0]] - np.logaddexp.reduce(raw), abs=1e-4
    )


async def test_limits_and_stops_keep_their_meaning(rig):
    await rig.verifier(scorer())
    await rig.drafter(scorer(noise=1))
    whole = await complete(rig)
    cut = await (await start(rig, max_tokens=7)).wait()
    assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:7], "length")
    stopped = await (await start(rig, stop="}")).wait()
    assert stopped.text == whole.text[: whole.text.index("}")]
    other = await complete(rig, ignore_eos=True, stop_token_ids=[VOCAB - 1])
    assert other.token_ids == [*whole.token_ids[:-1], VOCAB - 1]


@pytest.mark.parametrize("drafts", [False, True])
async def test_a_verifier_killed_inside_an_object_leaves_equal_output(rig, drafts):
    first = await rig.verifier(held := scorer(delay_s=0.002))
    if drafts:
        await rig.drafter(scorer(noise=1))
    sampling = {"temperature": 1.0, "seed": 11}
    whole = await complete(rig, **sampling)
    completion = await start(rig, **sampling)
    async for _ in completion:
        if not first.killed and completion.text.count("{") > completion.text.count("}"):
            held.gate.clear()
            await rig.verifier(spare := scorer())
            await first.kill()
            held.gate.set()
    assert completion.token_ids == whole.token_ids
    assert len(PROMPT) < max(len(job.tokens) for jobs in spare.passes[6:] for job in jobs)


async def test_a_router_that_adopts_a_session_keeps_its_grammar(rig):
    first, second = rig.router_node, await rig.router()
    await rig.verifier(held := scorer(delay_s=0.002))
    whole = await complete(rig)
    completion = await start(rig, router=first.role, note=b"")
    await anext(deltas := aiter(completion))
    held.gate.clear()
    adoption = asyncio.ensure_future(second.role.adopt(completion.id, bytes(16)))
    await until(lambda: second.role.generations)
    held.gate.set()
    generation = await adoption
    assert [token async for chunk in generation for token in chunk.tokens] == whole.token_ids
    assert generation.session.epoch != 1
    await deltas.aclose()


async def test_only_a_verifier_that_offers_grammars_gets_one(rig, grammar_tokenizer):
    rig.grammar_tokenizer = None
    unable = await rig.verifier(scorer())
    with pytest.raises(BadRequest, match="extension that the verifier does not offer"):
        await start(rig)
    rig.grammar_tokenizer = grammar_tokenizer
    await rig.verifier(scorer())
    await asyncio.gather(*(complete(rig, FLAG) for _ in range(4)))
    assert not sent(unable, "POST", "sessions")


async def test_the_verifier_names_what_is_wrong_with_a_grammar(rig):
    await rig.verifier(scorer())
    with pytest.raises(BadRequest, match=r"the grammar cannot be enforced.*missing"):
        await start(rig, None, grammar="start: missing")
    with pytest.raises(BadRequest, match="no stop token"):
        await rig.generate(PROMPT, options={"grammar": 'start: "a"'})
    with pytest.raises(GenerationFailed, match="the grammar cannot be enforced"):
        await complete(
            rig, None, grammar='start: "a" dead\ndead: dead "b" | "c" never\nnever: never'
        )


async def test_a_grammar_may_name_special_tokens(rig):
    await rig.verifier(scorer())
    await rig.drafter(scorer(noise=1))
    done = await complete(rig, None, grammar='start: <[1]> %json {"const": 5} <[2]>')
    assert (done.token_ids, done.text) == ([1, *rig.tokenizer.encode("5"), 2, 0], "5")


async def test_other_sessions_run_while_a_role_compiles(rig, monkeypatch):
    await rig.verifier(scorer())
    await rig.drafter(scorer(noise=1))
    entered, leave, constrain = (
        threading.Event(),
        threading.Semaphore(0),
        GrammarTokenizer.constrain,
    )

    def slowly(*arguments):
        entered.set()
        assert leave.acquire(timeout=30)
        return constrain(*arguments)

    monkeypatch.setattr(GrammarTokenizer, "constrain", slowly)
    waiting = asyncio.ensure_future(complete(rig))
    for _role in ("verifier", "drafter"):
        await until(entered.is_set)
        entered.clear()
        other = await complete(rig, None, max_tokens=8, ignore_eos=True)
        assert other.token_ids == scorer().greedy(PROMPT, 8)
        leave.release()
    leave.release(100)
    await waiting


async def test_a_suffix_drafter_for_another_tokenizer_drafts_without_the_grammar(
    rig, grammar_tokenizer
):
    await rig.verifier(scorer())
    rig.grammar_tokenizer = GrammarTokenizer(rig.tokenizer)
    rig.grammar_tokenizer.digest, rig.grammar_tokenizer.constrain = bytes(32), None
    await rig.drafter("suffix")
    assert (await complete(rig)).tally.accepted > 0
