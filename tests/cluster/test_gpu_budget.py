"""How engines divide a GPU. Their weights are only sizes, and the card only its free bytes."""

from types import SimpleNamespace

import pytest
import torch

from sdcp.cluster import gpu_budget
from sdcp.engine.base import EngineOptions, UnsupportedModel
from sdcp.engine.torch.attention import LayerKv
from sdcp.engine.torch.kv import kv_budget
from sdcp.models import Checkpoint
from tests.support.tiny_models import tiny_model

GB = 10**9
CARD = 85 * GB
# Bytes of weights, layers and the width of a layer's keys.
SMALL, MEDIUM, LARGE = (2.5 * GB, 16, 512), (16 * GB, 32, 1024), (65.5 * GB, 64, 1024)


def footprint(weights, layers, width, **options):
    sizes = {"weight_bytes": int(weights), "position_values": 2 * layers * width}
    checkpoint = SimpleNamespace(is_gguf=False, is_quantised=False, dtype="bfloat16", **sizes)
    return gpu_budget.footprint(checkpoint, EngineOptions(**options))


def load_in_turn(models, monkeypatch, free=CARD - GB):
    """The positions that each gets, and the bytes that are left."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, CARD))
    footprints, positions = [footprint(*model) for model in models], []
    neighbours = gpu_budget.neighbours(footprints, False)
    for (weights, layers, width), others in zip(models, neighbours, strict=True):
        free -= weights
        total = int(weights) + others.weight_bytes
        options = EngineOptions(device_weight_bytes=total, device_kv_share=others.own_share)
        slot = torch.empty(1, 1, width, dtype=torch.bfloat16)
        positions.append(16 * kv_budget(options, 131_072, [LayerKv(slot, slot)] * layers, "cuda"))
        free -= positions[-1] * 4 * layers * width
    return positions, free


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ([SMALL, MEDIUM], 354_000),
        ([MEDIUM, SMALL], 354_000),
        ([SMALL, LARGE], 28_800),
        ([MEDIUM], 461_600),
    ],
)
def test_engines_get_equal_positions_out_of_nine_tenths(models, expected, monkeypatch):
    positions, free = load_in_turn(models, monkeypatch)
    assert positions == [pytest.approx(expected, rel=0.001)] * len(models)
    assert free == pytest.approx(0.1 * CARD - GB, rel=0.01)


def test_another_program_costs_kv_and_at_last_the_start(monkeypatch):
    positions, free = load_in_turn([SMALL, MEDIUM], monkeypatch, free=50 * GB)
    assert 100_000 < positions[1] < positions[0] and free == pytest.approx(0.03 * CARD, rel=0.01)
    with pytest.raises(UnsupportedModel, match=r"no room for KV: of its 85\.0 GB.* 1\.0 are free"):
        load_in_turn([MEDIUM], monkeypatch, free=17 * GB)


@pytest.mark.parametrize(
    ("drafter", "verifier", "others_gb", "share"),
    [
        ({}, {"device": "cuda:0"}, 2.5, 0.8),
        ({"device": "cuda:1"}, {}, 0, 1),
        ({"device": "cpu"}, {}, 0, 1),
        ({"device": "cuda:1"}, {"tensor_parallel": 2}, 2.5, 2 / 3),
        ({"dtype": "float32"}, {}, 5, 2 / 3),
        ({"kv_tokens": GB // 32_768}, {}, 3.5, 1),
    ],
)
def test_what_a_verifier_leaves_to_its_drafter(drafter, verifier, others_gb, share):
    both = [footprint(*SMALL, **drafter), footprint(*MEDIUM, **verifier)]
    found = gpu_budget.neighbours(both, False)[1]
    assert (found.weight_bytes / GB, found.own_share) == pytest.approx((others_gb, share), 0.001)


@pytest.mark.parametrize(("family", "values"), [("llama", 128), ("qwen3", 192), ("gpt2", 256)])
def test_a_position_is_sized_from_the_configuration(family, values, tmp_path):
    checkpoint = Checkpoint(tiny_model(tmp_path, family))
    assert gpu_budget.footprint(checkpoint, EngineOptions()).position_bytes == 4 * values
