"""What graphs and FlexAttention need beyond the contract suite, which they also pass."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from sdcp.engine.base import Job
from sdcp.engine.paging import PagedJob
from sdcp.engine.torch import graphs
from sdcp.engine.torch.tiles import FlexTiles, Shape, pack
from tests.support.engines import DEVICES, FLAGS, load_path
from tests.support.tiny_models import reference_logits, tiny_model

pytestmark = pytest.mark.parametrize("device", DEVICES)

TOKENS = np.random.default_rng(0).integers(256, size=600).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "mistral", context=600, sliding_window=40)


@pytest.fixture
def recorded(monkeypatch):
    shapes, record = [], graphs.Graphs._record

    def counting(self, indices, shape):
        shapes.append(shape)
        return record(self, indices, shape)

    monkeypatch.setattr(graphs.Graphs, "_record", counting)
    return shapes


@pytest.mark.parametrize("flags", ["cuda_graphs", "cuda_graphs+flex_attention"])
def test_steps_share_graphs_and_the_rest_run_without(device, flags, folder, recorded, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    scorer = load_path(f"fused-torch:{device}+{flags}", folder, kv_tokens=640)
    expected, at = reference_logits(folder, TOKENS), 0
    for count, captured in [(520, 0), (7, 1), (1, 1), (5, 1), (16, 2), (9, 2), (20, 2), (2, 2)]:
        logits = scorer.score([Job(0, at, TOKENS[at : at + count], count)])
        np.testing.assert_allclose(logits, expected[at : at + count], atol=1e-3)
        assert len(recorded) == captured
        at += count


@pytest.mark.parametrize("flags", FLAGS)
def test_bfloat16_stays_close(device, flags, folder):
    scorer = load_path(f"fused-torch:{device}+{flags}", folder, dtype="bfloat16", kv_tokens=128)
    scorer.score([Job(0, 0, TOKENS[:50], 0)])
    error = scorer.score([Job(0, 50, TOKENS[50:55], 5)]) - reference_logits(folder, TOKENS)[50:55]
    assert 0 < error.std() < 0.15


@pytest.mark.parametrize("window", [None, 5, 20])
def test_flex_attention_visits_just_the_blocks_that_its_mask_shows(device, window):
    """Uncompiled it ignores the lists of blocks, so the tests of its logits cannot check them."""
    jobs = [
        PagedJob([5, 2, 7, 0], 30, TOKENS[:33], 1),
        PagedJob([5, 2, 3], 32, [1], 1),
        PagedJob([8], 0, [1, 2], 2),
    ]
    shape = graphs.bucket(Shape.of(jobs))
    tiles = FlexTiles(torch.from_numpy(pack(jobs, shape, 9)).to(device), shape)
    mask = tiles._mask(10 * 16, window)
    shown = create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, device).view(-1, 16, 10, 16)
    lists = zip(mask.kv_indices[0, 0].tolist(), mask.kv_num_blocks[0, 0].tolist(), strict=True)
    for tile, (blocks, count) in zip(shown, lists, strict=True):
        assert sorted(blocks[:count]) == tile.any(0).any(1).nonzero().flatten().tolist()
        assert 9 not in blocks[:count]
