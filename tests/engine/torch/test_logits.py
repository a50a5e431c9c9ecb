"""The roles decide from logits on a device as they do from the full rows, and fetch far less."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sdcp._native import sampling
from sdcp.engine.base import Job
from sdcp.engine.torch.compute import fetch
from sdcp.engine.torch.logits import TOP_TOKENS, deliver
from sdcp.grammar.compiler import GrammarTokenizer
from sdcp.models import Tokenizer
from sdcp.protocol.codes import Rule
from sdcp.sampling.chain import ProcessorChain
from sdcp.sampling.draft import Draft, DraftSampler
from sdcp.sampling.judge import Judge
from tests.support.engines import DEVICES, load_path
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import EOS, save_tokenizer

pytestmark = pytest.mark.parametrize("device", DEVICES)

VOCAB = 20_011
PROMPT = [1, 2, 3]
DRAFTED = 4
BIAS = {"bias_tokens": [7], "bias_milli": [100_000]}
PROFILES = [
    {},
    {"temperature_milli": 0},
    {"temperature_milli": 700},
    {"temperature_milli": 2500},
    {"top_k": 40, "top_p_milli": 950},
    {"top_k": TOP_TOKENS, "temperature_milli": 3000},
    {"top_k": 2000, "temperature_milli": 3000},
    {"top_p_milli": 800},
    {"top_p_milli": 900, "temperature_milli": 1500},
    {"top_p_milli": 0},
]


@pytest.fixture
def fetched(monkeypatch):
    """The bytes of each tensor that has left the device."""
    sizes = []

    def counting(values):
        sizes.append(values.nbytes)
        return fetch(values)

    monkeypatch.setattr("sdcp.engine.torch.logits.fetch", counting)
    return sizes


def on(device, rows, dtype=torch.float32):
    return deliver(torch.tensor(rows).to(device, dtype), keep_on_device=True)


def rows_like_a_model(seed, count=DRAFTED + 1, slope=1.6):
    """Probabilities fall as a power of rank. Values are bfloat16's, so many of them tie."""
    generator = np.random.default_rng(seed)
    falling = 12 - slope * np.log(np.arange(1, VOCAB + 1))
    rows = np.stack([generator.permutation(falling) for _ in range(count)])
    return torch.tensor(rows).bfloat16().float().numpy()


def sampler_for(rule, profile, vocab=VOCAB, sparse_top=64, options=None, constraint=None):
    contract = {"rule": rule, "stop": [], "sampling": profile}
    chain = ProcessorChain(options or {}, PROMPT, constraint)
    return DraftSampler(contract, PROMPT, chain, vocab, sparse_top)


def judge_for(rule, profile, max_new=100, options=None, constraint=None):
    contract = {"rule": rule, "max_new": max_new, "stop": [], "sampling": profile}
    chain = ProcessorChain(options or {}, PROMPT, constraint)
    return Judge(bytes(16), contract, PROMPT, [], chain, (options or {}).get("logprobs"))


def proposal(rule, profile, target, seed):
    """What a drafter that is near the target proposes: the tokens, and their rows under rule 2."""
    sampler, draft = sampler_for(rule, profile, sparse_top=1000), Draft()
    noise = np.random.default_rng(seed).standard_normal(VOCAB, np.float32)
    for row in target[:-1]:
        sampler.pick(draft, row + 0.5 * noise, random.Random(seed + len(draft.tokens)))
    if not draft.sparse_rows:
        return draft.tokens, None
    return draft.tokens, sampling.DraftRows.sparse(b"".join(draft.sparse_rows), draft.tokens, VOCAB)


@pytest.mark.parametrize("rule", [Rule.GREEDY, Rule.SPECULATIVE, Rule.COUPLED])
def test_each_rule_gives_the_verdicts_of_the_full_rows(device, rule):
    lengths = set()
    for seed in range(18):
        target = rows_like_a_model(seed, slope=[0.05, 1.1, 2.0][seed % 3])
        target[-1, 50 + seed * 1000 :] = -np.inf
        target = target[: 1 if seed == 7 else None]
        whole = on(device, np.concatenate([target[:1] + 1, target]), torch.bfloat16)
        for profile in PROFILES[: 1 if rule == Rule.GREEDY else None]:
            profile = {**profile, "seed": seed}
            arguments = (3, *proposal(rule, profile, target, seed), profile)
            expected = judge_for(rule, profile).judge(target, *arguments)
            assert judge_for(rule, profile).judge(whole[1:], *arguments) == expected, profile
            lengths.add(expected.accepted)
    assert {0, DRAFTED} < lengths


@pytest.mark.parametrize("rule", [Rule.GREEDY, Rule.SPECULATIVE, Rule.COUPLED])
def test_a_grammar_may_allow_only_tokens_outside_the_top(device, rule, tmp_path):
    save_tokenizer(tmp_path)
    grammar_tokenizer, profile = GrammarTokenizer(Tokenizer.load(tmp_path)), {"top_k": 3, "seed": 1}
    target = rows_like_a_model(0)
    target[:, :EOS] -= 20

    def digits():
        return grammar_tokenizer.constrain("start: /[0-9]{9}/", [EOS], VOCAB)

    sampler, draft = sampler_for(rule, profile, constraint=digits()), Draft()
    for position in range(DRAFTED):
        sampler.pick(draft, on(device, target)[position], random.Random(position))
    rows = None
    if draft.sparse_rows:
        rows = sampling.DraftRows.sparse(b"".join(draft.sparse_rows), draft.tokens, VOCAB)
    on_device, in_memory = (
        judge_for(rule, profile, constraint=digits()).judge(logits, 1, draft.tokens, rows, profile)
        for logits in (on(device, target), target)
    )
    assert on_device == in_memory
    assert on_device.accepted == DRAFTED and bytes(on_device.emitted).isdigit()


@pytest.mark.parametrize(
    ("rule", "profile", "most_rows"),
    [
        (Rule.GREEDY, {}, 0.001),
        (Rule.SPECULATIVE, {"top_k": 40}, 0.26),
        (Rule.SPECULATIVE, {"top_p_milli": 900}, 0.26),
        (Rule.SPECULATIVE, {}, 1.4),
        (Rule.COUPLED, {"top_k": 40}, 0.26),
        (Rule.COUPLED, {"temperature_milli": 700}, 0.5),
        (Rule.COUPLED, {}, 2),
    ],
)
def test_a_round_of_five_rows_fetches_few_bytes(device, rule, profile, most_rows, fetched):
    for seed in range(12):
        target, profile = rows_like_a_model(seed), {**profile, "seed": seed}
        logits = on(device, target)
        judge = judge_for(rule, profile)
        judge.judge(logits, 0, *proposal(rule, profile, target, seed), profile)
    assert 0 < sum(fetched) / 12 / target[0].nbytes < most_rows


def test_rule_2_without_a_seed_follows_the_target_though_it_runs_twice(device, monkeypatch):
    generator = random.Random(0)
    source = SimpleNamespace(randbits=generator.getrandbits, token_bytes=generator.randbytes)
    monkeypatch.setattr("sdcp.sampling.judge.secrets", source)
    probabilities = np.array([0.3, 0.2, *[0.5 / 1000] * 1000], np.float32)
    logits = on(device, np.log([probabilities, probabilities]))
    rows = sampling.DraftRows.dense(np.eye(1002, dtype=np.float32)[0].tobytes(), [0], 1002)
    judge = judge_for(Rule.SPECULATIVE, {}, max_new=9999)
    first = [judge.judge(logits, 0, [0], rows, {}).emitted[0] for _ in range(1000)]
    # Three deviations. Drawing again after a rejection would give the first 510.
    np.testing.assert_allclose(np.bincount(np.minimum(first, 2)), [300, 200, 500], atol=45)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (5, {"logprobs": 3}),
        (5, BIAS),
        (5, {"min_p_micro": 900_000}),
        (5, {"allowed_tokens": [4, 9], "repetition_milli": 1500}),
        (2, {}),
    ],
)
def test_logprobs_penalties_and_a_last_short_round_use_full_rows(device, count, options):
    target, profile = rows_like_a_model(0), {"seed": 1}
    arguments = (0, *proposal(Rule.COUPLED, profile, target, 0), profile)
    ours, theirs = (judge_for(Rule.COUPLED, profile, count, options) for _ in range(2))
    logits = on(device, target[:count])
    assert ours.judge(logits, *arguments) == theirs.judge(target[:count].copy(), *arguments)
    np.testing.assert_array_equal(logits, target[:count])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_unusable_logits_are_refused_and_spare_the_rest_of_the_pass(device, bad):
    target, profile = rows_like_a_model(0, count=3), {"seed": 0}
    target[1, 0 if bad == -np.inf else -1 :] = bad
    logits = on(device, target)
    for rule in (Rule.GREEDY, Rule.SPECULATIVE, Rule.COUPLED):
        judge = judge_for(rule, profile)
        with pytest.raises(sampling.BadLogits):
            judge.judge(logits[1:2], 0, [], None, profile)
        with pytest.raises(sampling.BadLogits):
            sampler_for(rule, profile).pick(Draft(), logits[1], random.Random(0))
        arguments = (0, [], None, profile)
        expected = judge_for(rule, profile).judge(target[2:], *arguments)
        assert judge.judge(logits[2:], *arguments) == expected


@pytest.mark.parametrize(
    ("rule", "sampler", "full_rows"),
    [
        (Rule.GREEDY, {}, False),
        (Rule.COUPLED, {}, False),
        (Rule.SPECULATIVE, {}, False),
        (Rule.SPECULATIVE, {"sparse_top": 0}, True),
        (Rule.GREEDY, {"vocab": 5}, True),
        (Rule.GREEDY, {"options": BIAS}, True),
        (Rule.COUPLED, {"options": {"allowed_tokens": [4, 9]}}, True),
    ],
)
def test_a_drafter_picks_what_it_would_from_the_full_rows(
    device, rule, sampler, full_rows, fetched
):
    target, sampler = rows_like_a_model(0), sampler_for(rule, {"seed": 0, "top_k": 50}, **sampler)
    logits, ours, theirs = on(device, target), Draft(), Draft()
    for seed, (row, full) in enumerate(zip(logits, target, strict=True)):
        confidence = sampler.pick(ours, row, random.Random(seed))
        assert confidence == pytest.approx(sampler.pick(theirs, full, random.Random(seed)), 1e-4)
    assert (ours.tokens, ours.sparse_rows) == (theirs.tokens, theirs.sparse_rows)
    np.testing.assert_array_equal(ours.dense_rows, theirs.dense_rows)
    assert (sum(fetched) > target.nbytes / 10) == full_rows


@pytest.mark.parametrize("path", ["fused-torch:{}", "general:{}"])
def test_an_engine_leaves_rows_on_the_device_that_outlive_the_next_pass(
    device, path, tmp_path, fetched
):
    folder, jobs = tiny_model(tmp_path), [Job(0, 0, [1, 2, 3], 2), Job(1, 0, [4], 1)]
    scorer = load_path(path.format(device), folder, device_logits=True)
    logits = scorer.score(jobs)
    assert sum(fetched) == 3 * 12
    scorer.score([Job(0, 0, [5, 6, 7], 2), Job(1, 0, [8], 1)])
    assert list(scorer.score([Job(2, 0, [1], 0)])) == []
    expected = load_path(path.format(device), folder).score(jobs)
    assert logits.best()[0].tolist() == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose([np.asarray(row) for row in logits], expected, atol=1e-5)
