"""The logprobs of a prompt's tokens, and sessions that generate nothing, through real roles."""

import asyncio

import cbor2
import numpy as np
import pytest
from scipy.special import log_softmax

from sdcp.protocol import log
from sdcp.router.request import OPEN_SCOPE, BadRequest, GenerationFailed, NotReady
from sdcp.transport.base import Response
from tests.support import kv
from tests.support.cache import until
from tests.support.rig import read, sent
from tests.support.scores import assert_scores, scores_of
from tests.support.tiny_models import reference_logits, tiny_model
from tests.support.toy import ToyScorer, rounded
from tests.support.toy_stepper import ToyStepper, ToyStepperWithRows
from tests.verifier.test_runner_interface import Stateless

MODEL = ToyScorer()
PROMPT = [n * n % 31 for n in range(60)]
ROWS = np.stack([MODEL.logits(PROMPT[:end]) for end in range(1, len(PROMPT))])
SCORED = {"options": {"prompt_logprobs": 2}}
RESUMABLE = SCORED | {"note": b"note"}


@pytest.fixture(autouse=True)
def short_pages(monkeypatch):
    monkeypatch.setattr("sdcp.verifier.session.OUTPUT_PAGE_TOKENS", 25)


async def check(generation, count):
    """The scores are whole by the first chunk, and the output is as it would be without them."""
    async with asyncio.timeout(30):
        await anext(aiter(generation))
    assert_scores(generation, PROMPT, ROWS, top=2)
    assert await read(generation) == MODEL.greedy(PROMPT, count)


async def commits(rig, generation):
    ref = f"{rig.cache.uri}/sessions/{generation.id}/log"
    records = log.parse((await rig.router_node.host.cache.read_log(ref)).records)
    return [record["emitted"] for record in records if "round" in record]


async def test_a_session_may_generate_nothing_and_then_gets_no_drafter(rig):
    await rig.router()
    verifier = await rig.verifier(ToyScorer(), prefill_tokens=16)
    drafter = await rig.drafter(ToyScorer(noise=0.5))
    for prompt, asked in [(PROMPT, {}), (PROMPT[:1], SCORED), (PROMPT, SCORED)]:
        generation = await rig.generate(prompt, max_tokens=0, **asked)
        assert [(chunk.tokens, chunk.finish) async for chunk in generation] == [([], "length")]
        assert len(generation.prompt_ranks) == (len(prompt) - 1 if asked else 0)
    await check(generation, 0)
    assert not sent(drafter, "POST", "assignments") and not sent(verifier, "PUT", "drafter")
    await check(await rig.generate(PROMPT, max_tokens=20, **SCORED), 20)
    assert verifier.metric("sdcp_spec_decode_num_accepted_tokens_total") > 0
    await until(lambda: verifier.metric("sdcp_kv_blocks_used") == 0)


async def test_scores_are_the_same_bits_whatever_kv_is_cached_and_they_leave_kv(rig, tmp_path):
    folder, prompt = tiny_model(tmp_path / "model", context=1024), kv.PROMPT
    biased = {"bias_tokens": prompt[1:2], "bias_milli": [9000], "prompt_logprobs": 20}

    async def scores(count):
        generation = await rig.generate(
            prompt, max_tokens=count, options=biased, sampling={"top_k": 1}
        )
        await read(generation)
        assert_scores(generation, prompt, reference_logits(folder, prompt[:-1]), 20, 2e-3)
        return scores_of(generation)

    await rig.router()
    first = await rig.verifier(kv.counted(folder))
    cold = await scores(0)
    assert (await kv.answer(rig))[1] == 144
    assert await scores(1) == cold
    await kv.published(first, 4)
    await first.kill()
    await rig.verifier(kv.counted(folder), prefill_tokens=9)
    *twins, _ = await asyncio.gather(scores(0), scores(3), kv.answer(rig))
    assert twins == [cold, cold]


@pytest.mark.parametrize("count", [0, 30])
@pytest.mark.parametrize("moment", ["before", "during", "between pages"])
async def test_scores_outlive_their_verifier(rig, count, moment):
    scorer, reached = ToyScorer(), asyncio.Event()

    async def hold_second_page(request, handle):
        if request.path.endswith("x-prompt-scores") and request.query != "from=0":
            reached.set()
            await asyncio.Event().wait()
        return await handle(request)

    def hold_second_pass(jobs, score=scorer.score):
        if jobs[0].start:
            scorer.gate.clear()
        return score(jobs)

    await rig.router()
    first = await rig.verifier(scorer, prefill_tokens=16, intercept=hold_second_page)
    if moment == "before":
        scorer.gate.clear()
    elif moment == "during":
        scorer.score = hold_second_pass
    generation = await rig.generate(PROMPT, max_tokens=count, **SCORED)
    await until(lambda: reached.is_set() or not scorer.gate.is_set())
    reading = asyncio.create_task(check(generation, count))
    await first.kill()
    scorer.gate.set()
    await rig.verifier(ToyScorer())
    await reading
    assert generation.session.epoch > 1


async def test_a_successor_does_not_score_what_the_router_has(rig):
    await rig.router()
    first = await rig.verifier(ToyScorer(delay_s=0.003))
    generation = await rig.generate(PROMPT, max_tokens=60, **SCORED)
    second = await rig.verifier(ToyScorer())
    await read(generation, {1: first.kill})
    await check(generation, 60)
    [opening] = sent(second, "POST", "sessions")
    assert "x_options" not in opening


@pytest.mark.parametrize(("count", "finishes"), [(0, True), (5, True), (0, False), (90, False)])
async def test_an_adopted_session_has_its_scores_at_once(rig, count, finishes):
    other, _ = await rig.router(), await rig.router()
    await rig.verifier(ToyScorer(delay_s=0.002), prefill_tokens=16)
    drafter = await rig.drafter(ToyScorer(noise=0.5))
    begun = await rig.generate(PROMPT, max_tokens=count, **RESUMABLE)
    if finishes:
        await read(begun)
    for _ in range(2):
        adopted = await other.role.adopt(begun.id, OPEN_SCOPE)
        assert_scores(adopted, PROMPT, ROWS, top=2)
        assigned = len(sent(drafter, "POST", "assignments"))
        await check(adopted, count)
    assert len(sent(drafter, "POST", "assignments")) == assigned
    emitted = await commits(rig, begun)
    assert all(emitted) if count else emitted == [[]]


async def test_no_other_precision_scores_an_adopted_session(rig):
    router = await rig.router(recovery_s=0.05)
    first = await rig.verifier(rounded("float32"))
    begun = await rig.generate(PROMPT, max_tokens=0, **RESUMABLE)
    await read(begun)
    await first.kill()
    await rig.verifier(rounded("int8"))
    with pytest.raises(NotReady, match="precision float32"):
        await router.role.adopt(begun.id, OPEN_SCOPE)


class Spoiled(ToyScorer):
    """Its row after so many tokens is not a number."""

    def __init__(self, length):
        super().__init__()
        self._length = length

    def logits(self, tokens):
        return super().logits(tokens) * (np.nan if len(tokens) == self._length else 1)


@pytest.mark.parametrize("count", [0, 5])
async def test_an_unusable_row_of_the_prompt_fails_only_a_session_that_scores_it(rig, count):
    await rig.router()
    await rig.verifier(Spoiled(40), prefill_tokens=16)
    with pytest.raises(GenerationFailed, match="logits are unusable"):
        await rig.tokens(PROMPT, max_tokens=count, **SCORED)
    assert await rig.tokens(PROMPT, max_tokens=5) == MODEL.greedy(PROMPT, 5)


async def test_a_session_that_failed_later_is_adopted_with_its_scores_and_its_failure(rig):
    router = await rig.router()
    await rig.verifier(Spoiled(len(PROMPT) + 3))
    generation = await rig.generate(PROMPT, max_tokens=9, **RESUMABLE)
    for _ in range(2):
        assert (await anext(aiter(generation))).tokens
        assert_scores(generation, PROMPT, ROWS, top=2)
        with pytest.raises(GenerationFailed):
            await read(generation)
        generation = await router.role.adopt(generation.id, OPEN_SCOPE)
    assert [len(emitted) for emitted in await commits(rig, generation)] == [1, 1, 1, 0]


async def test_a_cancelled_session_is_scored_no_further(rig):
    await rig.router()
    scorer = ToyScorer(delay_s=0.005)
    verifier = await rig.verifier(scorer, prefill_tokens=9)
    (await rig.generate(PROMPT * 60, max_tokens=0, **SCORED)).cancel()
    await until(lambda: verifier.metric("sdcp_sessions") == 0 and not scorer.sequences)
    assert verifier.metric("sdcp_computed_positions") < 1800


@pytest.mark.parametrize(
    "change",
    [
        lambda page: {"from": 1},
        lambda page: {"ranks": page["ranks"][1:]},
        lambda page: {"logprobs": page["logprobs"][::-1]},
        lambda page: {"logprobs": [entry[:-1] for entry in page["logprobs"]]},
        lambda page: {"logprobs": page["logprobs"] * 3, "ranks": page["ranks"] * 3},
    ],
)
async def test_a_verifier_that_garbles_scores_loses_the_session(rig, change):
    async def garble_once(request, handle):
        response = await handle(request)
        if not request.path.endswith("x-prompt-scores"):
            return response
        verifier.intercept, page = None, cbor2.loads(response.body)
        return Response(200, response.headers, cbor2.dumps(page | change(page)))

    await rig.router()
    verifier = await rig.verifier(ToyScorer(), intercept=garble_once)
    generation = await rig.generate(PROMPT, max_tokens=0, **SCORED)
    await check(generation, 0)
    assert generation.session.epoch == 2


async def test_a_stepper_scores_through_preemptions(rig):
    await rig.router()
    verifier = await rig.verifier(ToyStepperWithRows(preempt_every=9))
    counts = [0, 0, 9, 9]
    generations = [await rig.generate(PROMPT, max_tokens=count, **SCORED) for count in counts]
    await asyncio.gather(*map(check, generations, counts))
    assert verifier.metric("sdcp_kv_preemptions") > 0


@pytest.mark.parametrize("engine", [ToyStepper, Stateless])
async def test_an_engine_that_has_no_rows_of_a_prompt_is_not_asked(rig, engine):
    await rig.router()
    await rig.verifier(engine())
    with pytest.raises(BadRequest, match="does not offer is needed: prompt_logprobs"):
        await rig.generate(PROMPT, max_tokens=0, **SCORED)
    await rig.verifier(ToyScorer())
    await check(await rig.generate(PROMPT, max_tokens=0, **SCORED), 0)
    for top in (-1, 21):
        with pytest.raises(BadRequest, match="prompt_logprobs must be from 0 to 20"):
            await rig.generate(PROMPT, options={"prompt_logprobs": top})


@pytest.mark.full
async def test_scores_may_be_larger_than_any_message(rig, monkeypatch):
    class Constant(ToyScorer):
        def score(self, jobs):
            return np.tile(ROWS[0], (sum(job.rows for job in jobs), 1))

    monkeypatch.undo()
    await rig.router()
    await rig.verifier(Constant(context=1 << 17), prefill_tokens=4096)
    prompt = PROMPT * 2000
    generation = await rig.generate(prompt, max_tokens=0, options={"prompt_logprobs": 20})
    await read(generation)
    assert sum(map(len, generation.prompt_logprobs)) > 16 << 20
    logprobs = np.frombuffer(b"".join(generation.prompt_logprobs), "<f4")[1::42]
    np.testing.assert_allclose(logprobs, log_softmax(ROWS[0])[prompt[1:]], atol=1e-5)
