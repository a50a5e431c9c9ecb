"""Drafts whose steps the engine takes by itself. A toy model stands in for one on a device."""

import pytest

from sdcp.router.request import Speculation
from tests.support.toy import PickingScorer, ToyScorer

pytestmark = pytest.mark.usefixtures("longest_drafts")

SEEDED = {"sampling": {"seed": 7, "temperature_milli": 1500, "top_k": 9}}


async def counts(rig, scorer, prompt, **request):
    """Checks the output. Returns how many tokens were proposed, and how many of them accepted."""
    await rig.router(always_speculate=True)
    verifier = await rig.verifier(ToyScorer())
    expected = await rig.tokens(prompt, max_tokens=60, **request)
    await rig.drafter(scorer, suffix=False, prefill_tokens=16)
    assert await rig.tokens(prompt, max_tokens=60, **request) == expected
    return [
        verifier.metric(f"sdcp_spec_decode_num_{n}_tokens_total") for n in ("draft", "accepted")
    ]


@pytest.mark.parametrize("request_", [{}, SEEDED], ids=["rule 1", "rule 192"])
async def test_the_targets_own_model_is_always_right(rig, request_):
    proposed, accepted = await counts(rig, scorer := PickingScorer(), [3, 1, 4] * 20, **request_)
    assert accepted >= proposed - 1 > 40
    assert 0 in scorer.drafts and max(scorer.drafts) > 3


async def test_kv_follows_the_committed_text_and_each_position_is_scored_once(rig):
    proposed, accepted = await counts(rig, scorer := PickingScorer(noise=0.7), [3, 1, 4])
    assert proposed > accepted > 20
    assert sum(len(job.tokens) for jobs in scorer.passes for job in jobs) < proposed + 15


async def test_a_draft_ends_with_the_draft_models_context(rig):
    assert (await counts(rig, PickingScorer(context=23), [3, 1, 4]))[1] >= 15


async def test_a_token_that_the_target_lacks_is_picked_again_on_the_host(rig):
    proposed, accepted = await counts(rig, scorer := PickingScorer(vocab=48), [3, 1, 4])
    assert accepted >= proposed - 1 > 40 and scorer.drafts


@pytest.mark.parametrize(
    "request_",
    [{"speculation": Speculation(rule=2)}, {"options": {"bias_tokens": [7], "bias_milli": [900]}}],
    ids=["rule 2", "a processor"],
)
async def test_what_needs_the_logits_goes_step_by_step(rig, request_):
    proposed, accepted = await counts(rig, scorer := PickingScorer(), [3, 1, 4], **request_)
    assert accepted >= proposed - 1 > 40 and not scorer.drafts


@pytest.mark.parametrize(
    ("scorer", "extensions", "rule"),
    [(ToyScorer, True, 2), (PickingScorer, True, 192), (PickingScorer, False, 2)],
)
async def test_sampling_stays_on_the_device_if_every_peer_can(rig, scorer, extensions, rule):
    await rig.router()
    await rig.verifier(scorer())
    await rig.drafter(ToyScorer(), extensions=extensions)
    generation = await rig.generate([3], max_tokens=1, sampling={"temperature_milli": 700})
    assert generation.contract["rule"] == rule
