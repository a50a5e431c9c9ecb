"""Fixed answers: Appendix A of the draft, and the vectors of docs/protocol.md."""

import numpy as np
import pytest

from sdcp._native import sampling, wire
from sdcp._native.sampling import DraftRows, Draws, Profile
from tests.support import reference

TARGET = "254e528c669a2084c9727298cacb83e8854e0a6ff80e2bf18096b9dce0f7ebda"
TOKENIZER = "9f42a7a29dca3063ad26d7be7fe6a930fa38afb1a703e4f7ff538db4e133b19c"
CONTRACT = {
    "target": bytes.fromhex(TARGET),
    "tokenizer": bytes.fromhex(TOKENIZER),
    "rule": 1,
    "m_max": 8,
    "max_new": 256,
    "stop": [2],
    "low_rounds": 3,
    "fallback": [1, 2, 3, 5],
}
ENCODED = bytes.fromhex(
    f"a8 6472756c65 01 6473746f70 8102 656d5f6d6178 08 66746172676574 5820{TARGET}"
    "676d61785f6e6577 190100 6866616c6c6261636b 8401020305"
    f"69746f6b656e697a6572 5820{TOKENIZER} 6a6c6f775f726f756e6473 03"
)
CONTRACT_DIGEST = "bcae60a92c622b03fa1c229bac9f5654076957e2f1a8bedcb3549ce4a6328e1f"
CHAIN = [
    "186b373698d5baf27716830811ffa6414887dd0a4f9d13db6c00e19bdb57b76e",
    "3372e0fd91b77611c3502da5b0a5c8a51540e055d7abdd0d1bcf91110e142c1c",
    "469bbe77ceb5b1540a4d61d826a3117e357e097c5ac20271306633559fccdf1f",
    "11fb5393281abde5125099b7fb0e2c0d42789143fb34b616cd3330cef502e396",
    "6dbdd8d0d66c12dbd9257e6207c433c29f2f3d101e2b9bcb86860bc25c9471fb",
    "e5014e14bd89e0bb113f5f3d9301836ef1b3e3d59a3d8b651f95b6503d785e5b",
]
KEY = bytes.fromhex("218a075c3f162334ccc923832964fd5670198ebe9aafff773e318489d23f48d7")


def test_the_contract_and_its_digest():
    assert len(ENCODED) == 143
    assert wire.encode(CONTRACT) == ENCODED
    assert wire.decode("contract", ENCODED) == CONTRACT
    assert wire.contract_digest(CONTRACT).hex() == CONTRACT_DIGEST
    assert wire.contract_digest(CONTRACT | {"low_ratio": 0}).hex() != CONTRACT_DIGEST


def test_the_chain():
    start = wire.chain_start(bytes.fromhex(CONTRACT_DIGEST), (1, 2, 3, 4))
    output = [17, 42, 7, 9, 13]
    assert [wire.chain_extend(start, output[:n]).hex() for n in range(6)] == CHAIN


@pytest.mark.parametrize("function", [wire.chain_start, wire.chain_extend])
def test_the_chain_truncates_nothing(function):
    assert function(bytes(32), [2**32 - 1]) != function(bytes(32), [0])
    for token in (2**32, 2**64, -1):
        with pytest.raises(ValueError, match="32 unsigned bits"):
            function(bytes(32), [token])
    with pytest.raises(ValueError, match="32 bytes"):
        function(bytes(31), [])


def test_the_example_round():
    logits = np.eye(16, dtype=np.float32)[[7, 9, 13, 5]]
    assert sampling.greedy_round(logits, [7, 9, 11]) == (2, 13)


@pytest.mark.parametrize(
    ("position", "purpose", "numerator"),
    [
        (1, 0, 3273951946866353),
        (2, 0, 8167342370522924),
        (1, 1, 8864083362299448),
        (3, 1, 276215747695493),
    ],
)
def test_seeded_draws(position, purpose, numerator):
    assert Draws.seeded(42, bytes(range(16)), 1).uniform(position, purpose) == numerator / 2**53


def test_the_noise_of_rule_192():
    assert sampling.coupled_key(42, [1, 2, 3, 4]) == reference.coupled_key(42, [1, 2, 3, 4]) == KEY
    assert reference.noise_words(KEY, 0, 0, 2).tolist() == [0xDC8435AFCF5BFFE6, 0xFAF2057C46EC3205]
    assert reference.noise_words(KEY, 0, 1, 2).tolist() == [0x38AE995566273E79, 0x9DDF345A960F3B0B]
    noise = reference.gumbel_noise(KEY, 0, 600)[[0, 1, 230, 256]]
    assert noise == pytest.approx([-0.410985242, 0.725719176, 7.447610348, 0.313255610], abs=1e-9)


@pytest.mark.parametrize(
    ("profile", "tokens"),
    [
        (Profile(), [261, 436, 522, 309, 14, 175]),
        (Profile(700, 100, 900), [441, 301, 77, 420, 14, 175]),
    ],
)
def test_the_tokens_of_rule_192(profile, tokens):
    logits = np.tile(-(np.arange(600) % 7) / 2, (6, 1)).astype(np.float32)
    assert sampling.coupled_round(logits, tokens[:5], profile, KEY, 0) == (5, tokens[5])


def test_the_sparse_row():
    data = bytes.fromhex("02000000 03000000 2c010000 0000003f 0000003f")
    logits = np.zeros((2, 400), np.float32)
    logits[0, [3, 300]] = 1
    assert sampling.draft_sparse(logits[0], Profile(), 0.75, 2)[::2] == (300, data)
    rows = DraftRows.sparse(data, [300], 400)
    assert sampling.speculative_round(logits, rows, Profile(top_k=2), Draws.secure())[0] == 1
