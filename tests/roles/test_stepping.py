"""A verifier on an engine that schedules by itself: preemption, prediction heads and adapters."""

import asyncio
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from scipy.stats import chisquare

from sdcp.engine.base import EngineLost
from sdcp.models.adapters import Adapter
from sdcp.models.heads import Head
from sdcp.protocol.codes import Rule
from sdcp.router import contract
from sdcp.router.request import BadRequest, NotReady, Request, Speculation
from tests.support import reference
from tests.support.rig import read, sent, until
from tests.support.toy import ToyScorer
from tests.support.toy_stepper import ToyStepper

MODEL, CLOSE = ToyScorer(), ToyScorer(noise=0.5)
HEAD = Head("mtp", "mtp", None, b"h" * 32)
PROMPT = [1, 2, 3]
ACCEPTED = "sdcp_spec_decode_num_accepted_tokens_total"
BY_HEAD = "sdcp_head_accepted_tokens_total"


def with_adapters(card, **seeds):
    adapters = (Adapter(name, Path(name), bytes([seed]) * 32) for name, seed in seeds.items())
    return replace(card, adapters=tuple(adapters))


def adapted(base, name):
    return replace(base, name=name, weights=None, base=base)


@pytest.mark.parametrize("extensions", [True, False])
async def test_drafts_stay_within_the_engines_limit_through_preemptions(
    rig, extensions, longest_drafts
):
    await rig.router(extensions=extensions)
    verifier = await rig.verifier(ToyStepper(max_draft=3, max_sequences=3, preempt_every=7))
    await rig.drafter(ToyScorer(noise=0.2), extensions=extensions)
    prompts = [[9], *([n, n + 1] for n in range(5))]
    outputs = await asyncio.gather(*(rig.tokens(prompt, max_tokens=40) for prompt in prompts))
    assert outputs == [MODEL.greedy(prompt, 40) for prompt in prompts]
    assert verifier.metric(ACCEPTED) > 60 and verifier.metric("sdcp_kv_preemptions") > 0


async def test_a_session_moves_from_the_head_to_a_drafter_and_back(rig):
    rig.card = replace(rig.card, head=HEAD)
    await rig.router()
    verifier = await rig.verifier(ToyStepper(CLOSE))
    generation = await rig.generate(PROMPT, max_tokens=4000)
    tokens, chunks = [], aiter(generation)

    async def read_until(condition):
        while not condition():
            tokens.extend((await anext(chunks)).tokens)

    await read_until(lambda: verifier.metric(BY_HEAD) > 5)
    assert verifier.metric(ACCEPTED) == verifier.metric(BY_HEAD)
    drafter = await rig.drafter(CLOSE)
    await read_until(lambda: verifier.metric(ACCEPTED) > verifier.metric(BY_HEAD) + 5)
    await drafter.kill()
    before = verifier.metric(BY_HEAD)
    await read_until(lambda: verifier.metric(BY_HEAD) > before + 5)
    generation.cancel()
    assert tokens == MODEL.greedy(PROMPT, len(tokens))


async def test_a_heads_rounds_stay_within_a_period_of_self_decoding(rig, monkeypatch):
    monkeypatch.setattr(contract, "_SELF_DECODE_TOKENS", 2)
    rig.card = replace(rig.card, head=HEAD)
    await rig.router()
    verifier = await rig.verifier(ToyStepper(MODEL))
    await rig.drafter(ToyScorer(sign=-1))
    assert await rig.tokens(PROMPT, max_tokens=9) == MODEL.greedy(PROMPT, 9)
    assert verifier.metric(BY_HEAD) == 1  # after six low rounds, two tokens in one round


async def test_a_request_chooses_the_head_a_drafter_or_none(rig):
    await rig.router()
    await rig.verifier(ToyStepper())
    rig.card = replace(rig.card, head=HEAD)
    verifier = await rig.verifier(ToyStepper(CLOSE))
    copier = await rig.drafter("suffix")

    async def accepted(drafters):
        before = verifier.metric(BY_HEAD)
        tokens = await rig.tokens(PROMPT, max_tokens=30, speculation=Speculation(drafters))
        assert tokens == MODEL.greedy(PROMPT, 30)
        return verifier.metric(BY_HEAD) - before

    assert all([await accepted(("mtp",)) > 0 for _ in range(3)])  # never at the other verifier
    await rig.nodes[2].kill()
    await until(lambda: len(rig.router_node.role.registry.verifiers(rig.target, 0)) == 1)
    assert await accepted(None) > 0 and not sent(copier, "POST", "assignments")
    assert await accepted(()) == await accepted(("suffix",)) == 0
    with pytest.raises(BadRequest, match="those running are: mtp, suffix"):
        await accepted(("other",))


@pytest.mark.full
async def test_a_head_keeps_rule_2_exact_and_the_wire_plain(rig):
    rig.card = replace(rig.card, head=HEAD)
    await rig.router(extensions=False)
    verifier = await rig.verifier(
        ToyStepper(ToyScorer(noise=1, vocab=3), vocab=3), extensions=False
    )
    sampled = {
        "sampling": {"temperature_milli": 2000},
        "speculation": Speculation(rule=Rule.SPECULATIVE),
    }
    counts = Counter()
    for _ in range(4):
        outputs = await asyncio.gather(
            *(rig.tokens([1, 2], max_tokens=3, **sampled) for _ in range(50))
        )
        counts.update((first, second) for first, second, _ in outputs)

    def chance(prompt, token):
        return reference.distribution(ToyScorer(vocab=3).logits(prompt), 2000)[token]

    pairs = [(a, b) for a in range(3) for b in range(3)]
    wanted = [200 * chance([1, 2], a) * chance([1, 2, a], b) for a, b in pairs]
    assert chisquare([counts[pair] for pair in pairs], wanted).pvalue > 1e-6
    assert verifier.metric(BY_HEAD) > 25


async def test_an_adapter_fails_over_only_to_a_verifier_with_the_very_same(rig):
    await rig.router()
    base = rig.card
    rig.card = with_adapters(base, sql=1, poems=2)
    first = await rig.verifier(ToyStepper())
    target, router = adapted(rig.target, "sql"), rig.router_node.role
    generation = await router.generate(Request(target, PROMPT, 1500))
    rig.card = with_adapters(base, sql=3)
    namesake = await rig.verifier(ToyStepper())
    rig.card = with_adapters(base, renamed=1)
    await rig.verifier(ToyStepper())
    assert await read(generation, {5: first.kill}) == ToyScorer(1).greedy(PROMPT, 1500)
    assert generation.contract["target"] == b"\1" * 32 and not sent(namesake, "POST", "sessions")

    another_base = replace(rig.target, name="other", weights=b"o" * 32)
    for unserved in (adapted(rig.target, "poems"), adapted(another_base, "sql")):
        with pytest.raises(NotReady):
            await router.generate(Request(unserved, PROMPT, 5))


async def test_a_failed_step_ends_the_verifier_and_the_session_goes_on(rig):
    await rig.router()
    first = await rig.verifier(engine := ToyStepper())
    generation = await rig.generate(PROMPT, max_tokens=1500)
    await rig.verifier(ToyStepper())

    async def fail():
        engine.failure = RuntimeError("a kernel failed")
        with pytest.raises(EngineLost, match="a step raised RuntimeError: a kernel failed"):
            await first.role.watch()
        await first.kill()

    assert await read(generation, {5: fail}) == MODEL.greedy(PROMPT, 1500)
