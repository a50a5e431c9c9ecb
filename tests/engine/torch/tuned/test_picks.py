"""Rules 1 and 192 on the device give the tokens of the Rust core."""

import numpy as np
import pytest
import torch

from sdcp._native import sampling
from sdcp.engine.base import Coupling
from sdcp.engine.torch.tuned.picks import pick
from tests.support.engines import KERNEL_DEVICES

pytestmark = pytest.mark.parametrize("device", KERNEL_DEVICES)

ON_GPU = torch.cuda.is_available()
PROFILES = [
    (1000, 0, 1000),
    (700, 0, 950),
    (3000, 40, 1000),
    (5000, 300, 600),
    (1, 0, 1),
    (1500, 2**31 - 1, 999),
]


def rows_with_ties(count, vocab, seed):
    """From flat to peaked, on a coarse grid, and some with a masked end or only negative values."""
    random = np.random.default_rng(seed)
    rows = random.standard_normal((count, vocab)) * random.choice([0.1, 1, 4], (count, 1))
    rows[::2] = np.round(rows[::2] * 4) / 4
    rows[1::3] -= 30
    rows[::5, vocab // 50 + 1 :] = -np.inf
    return torch.tensor(rows)


@pytest.mark.parametrize(
    ("dtype", "vocab"),
    [(torch.bfloat16, 128_256 if ON_GPU else 2100), (torch.float16, 1001), (torch.float32, 7)],
    ids=str,
)
def test_rule_192(device, dtype, vocab):
    count = 1400 if ON_GPU else 7
    logits, random = rows_with_ties(count, vocab, vocab).to(device, dtype), np.random.default_rng(1)
    profiles = [*PROFILES, None] * (count // 7)
    indices = random.integers(1 << 20, size=count).tolist()
    rules = [
        profile and (Coupling(random.bytes(32), 5, *profile), index + 5)
        for profile, index in zip(profiles, indices, strict=True)
    ]
    expected = [
        sampling.draft_greedy(row)
        + (
            sampling.draft_coupled(row, sampling.Profile(*profile), rule[0].key, index)
            if rule
            else sampling.draft_greedy(row)
        )
        for row, profile, rule, index in zip(
            logits.float().cpu().numpy(), profiles, rules, indices, strict=True
        )
    ]
    found, expected = pick(logits, rules).cpu().numpy(), np.array(expected)
    np.testing.assert_array_equal(found[:, ::2], expected[:, ::2])
    np.testing.assert_allclose(found[:, 1::2], expected[:, 1::2], rtol=1e-4)
    assert (found[:, 0] != found[:, 2]).sum() > count / 7


def test_of_equal_logits_a_cut_keeps_the_lowest_ids(device):
    logits = torch.full((6, 8300), -torch.inf, device=device, dtype=torch.bfloat16)
    tied = [3, 8190, 8191, 8192, 8193, 8299]
    logits[:, tied] = torch.tensor([0.0, -0.0] * 3, device=device, dtype=torch.bfloat16)
    keys = [bytes([number]) * 32 for number in range(len(logits))]
    profiles = [(1000, 4, 1000), (1000, 0, 600)] * 3
    rules = [(Coupling(key, 0, *profile), 0) for key, profile in zip(keys, profiles, strict=True)]
    found = pick(logits, rules).tolist()
    for row, key, profile, picks in zip(
        logits.float().cpu().numpy(), keys, profiles, found, strict=True
    ):
        token, chance = sampling.draft_coupled(row, sampling.Profile(*profile), key, 0)
        assert picks == pytest.approx([3, 1 / 6, token, chance]) and chance == 0.25


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", [None, (Coupling(bytes(32), 0, 1000, 5, 900), 0)])
def test_an_unusable_row_has_no_softmax_and_still_a_token_of_the_vocabulary(device, rule):
    logits = torch.zeros(4, 100, device=device, dtype=torch.bfloat16)
    logits[0, 99], logits[1, 50], logits[2] = torch.nan, torch.inf, -torch.inf
    found = pick(logits, [rule] * 4).cpu()
    assert found[:, 1::2].isnan().tolist() == [[True, True]] * 3 + [[False, False]]
    assert 0 <= found[:, ::2].min() <= found[:, ::2].max() < 100
