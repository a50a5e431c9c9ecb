"""Through real roles, with drafting on, each parameter does what transformers' processor does."""

import asyncio

import numpy as np
import pytest
import pytest_asyncio
import torch
from scipy.special import softmax

from sdcp.frontend.completion import Completion
from sdcp.frontend.params import Params
from sdcp.router.request import Speculation
from tests.api.serving import cluster_of, likeness
from tests.support import reference
from tests.support.processors import p_value, processed_logits
from tests.support.tiny_models import EOS, NEAR_TIE, tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = list(b"The quick brown fox jumps over the lazy dog; 0123456789 TIMES!")
REQUESTS, COUNT = 16, 80
# Rule 2 draws afresh in each run, so a true fit fails this once in 100,000 runs.
LEAST_P = 1e-5
CASES = {
    "min_p": {"min_p": 0.15},
    "repetition_penalty": {"repetition_penalty": 1.6},
    "min_tokens": {"min_tokens": 60},
    "bad_words": {
        "bad_words": [
            [EOS],
            *([token] for token in range(0, 256, 9)),
            *([a, b] for a in range(256) for b in range(a % 32, 256, 32)),
            *([*PROMPT[-2:], token] for token in range(0, 256, 2)),
        ]
    },
    "allowed_token_ids": {"allowed_token_ids": list(range(60, 220))},
}
CASES["all"] = {key: value for case in CASES.values() for key, value in case.items()}


def stops(name):
    """So many that, without `min_tokens`, an output would soon end."""
    return list(range(100, 150)) if "min_tokens" in CASES[name] else []


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    target = tiny_model(folder / "target")
    draft = likeness(target, folder / "near")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the reference takes many small steps
    async with cluster_of(target, draft) as cluster:
        yield cluster, target, str(draft)
    torch.set_num_threads(threads)


async def answers(served, name, rule, count, **sampling):
    cluster, _, draft = served
    speculation = Speculation((draft,), rule)
    fields = {"max_tokens": COUNT, "stop_token_ids": stops(name), "speculation": speculation}
    params = Params(**fields, **sampling, **CASES[name])

    async def answer(choice):
        started = await Completion.start(cluster.router, cluster.model, PROMPT, params, choice)
        return await started.wait()

    done = await asyncio.gather(*map(answer, range(count)))
    accepted, drafted = np.sum([(each.tally.accepted, each.tally.drafted) for each in done], axis=0)
    assert accepted > 0 and (count == 1 or accepted < drafted)
    return done


@pytest.mark.parametrize("rule", [2, 192])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "all" else pytest.mark.full) for name in CASES]
)
async def test_sampled_output_fits_the_processor_and_not_its_absence(served, name, rule):
    profile = {"temperature": 1.5} | ({"top_p": 0.9, "top_k": 50} if name == "all" else {})
    done = await answers(served, name, rule, REQUESTS, seed=7, **profile)

    def probs(**asked):
        stop = [EOS, *stops(name)]
        rows = [processed_logits(served[1], PROMPT, c.token_ids, stop, **asked) for c in done]
        return softmax(np.concatenate(rows).astype(float), axis=1)

    tokens = [token for each in done for token in each.token_ids]
    # On a thread, as the router would take a verifier that cannot report for dead.
    wanted = await asyncio.to_thread(probs, **profile, **CASES[name])
    plain = await asyncio.to_thread(probs, **profile)
    fit, control = p_value(tokens, wanted, plain), p_value(tokens, plain, wanted)
    print(f"{name}, rule {rule}: {len(tokens)} tokens, p = {fit:.3f}, control {control:.0e}")
    assert fit > LEAST_P > control
    impossible = np.count_nonzero(wanted[np.arange(len(tokens)), tokens] == 0)
    assert impossible <= ("min_p" in CASES[name])  # one may lie within rounding of the cut
    if rule == 192:
        key, first = reference.coupled_key(7, PROMPT), done[0].token_ids
        rows = enumerate(wanted[: len(first)])
        assert first == [reference.coupled_token(row, key, at) for at, row in rows]


@pytest.mark.parametrize("name", [name for name in CASES if name != "min_p"])
async def test_greedy_output_is_that_of_the_processor(served, name):
    [done] = await answers(served, name, 1, 1)
    tokens, stop = done.token_ids, [EOS, *stops(name)]

    def worst_gap(**asked):
        rows = processed_logits(served[1], PROMPT, tokens, stop, **asked)
        return (rows.max(axis=1) - rows[np.arange(len(tokens)), tokens]).max()

    assert worst_gap(**CASES[name]) <= NEAR_TIE < worst_gap()
