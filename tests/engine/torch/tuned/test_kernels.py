"""Each kernel of a layer against plain torch: on CUDA, or else under Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm, silu

from sdcp.engine.llama.config import parse
from sdcp.engine.llama.weights import Layer, Projection
from sdcp.engine.paging import PagedJob, blocks_for
from sdcp.engine.torch.attention import Batch, LayerKv
from sdcp.engine.torch.compute import rotations
from sdcp.engine.torch.llama import Llama
from sdcp.engine.torch.tuned import dense
from sdcp.engine.torch.tuned.attention import Attention
from tests.support.engines import KERNEL_DEVICES

pytestmark = pytest.mark.parametrize("device", KERNEL_DEVICES)

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3}
if torch.cuda.is_available():  # the interpreter cannot multiply in it
    TOLERANCE[torch.bfloat16] = 3e-2
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


def normal(device, dtype, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def assert_close(found, expected):
    tolerance = TOLERANCE[found.dtype]
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=tolerance)


@each_dtype
@pytest.mark.parametrize("width", [1, 72, 1025, 5120])
def test_the_norm_adds_in_place(device, dtype, width):
    hidden, part, weight = (normal(device, dtype, 3, width, seed=seed) for seed in range(3))
    for added in (None, part):
        total = hidden.clone() if added is None else hidden + added
        normed = dense.add_norm(hidden, added, weight[0], 1e-2)
        assert torch.equal(hidden, total)
        assert_close(normed, rms_norm(total.float(), [width], weight[0].float(), 1e-2))


@each_dtype
@pytest.mark.parametrize("width", [1, 1023, 1025])
def test_the_activation(device, dtype, width):
    gate_up = 4 * normal(device, dtype, 2, 2 * width)
    gate, up = gate_up.float().chunk(2, -1)
    assert_close(dense.activate(gate_up), silu(gate) * up)


class Unchanged:
    """Stands in for a matrix, so that the plain path attends over what it is given."""

    def apply(self, rows, bias):
        return rows


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "head_norms", "spans"),
    [
        (4, 1, 128, None, False, [(0, 1), (15, 2), (700, 1), (129, 16), (30, 19)]),
        (14, 2, 24, None, True, [(16, 10), (255, 1), (0, 3)]),
        (2, 2, 64, 5, False, [(400, 16), (3, 4), (64, 1)]),
        (3, 1, 8, 100, True, [(250, 7), (99, 2)]),
        (20, 1, 256, None, False, [(140, 3)]),
        (2, 1, 16, None, False, [(2500, 2)]),
    ],
)
def test_attention_reads_only_the_slots_that_were_written(
    device, dtype, heads, kv_heads, size, window, head_norms, spans
):
    """`spans` has each job's start and length. All other KV, and the padding's rows, are NaN."""
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    rest = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"], 1)
    config = parse({"model_type": "llama", "max_position_embeddings": 2600, **sizes, **rest})
    config = replace(config, rope_gain=1.1)
    free = np.random.default_rng(0).permutation(200).tolist()
    jobs = [
        PagedJob([free.pop() for _ in range(blocks_for(start + count))], start, [0] * count, 0)
        for start, count in spans
    ]
    kv = torch.full((2, 200 * 16, kv_heads, size), torch.nan, device=device, dtype=dtype)
    for seed, job in enumerate(job for job in jobs if job.start):
        history = normal(device, dtype, 2, job.start, kv_heads, size, seed=seed)
        Batch([PagedJob(job.blocks, 0, [0] * job.start, 0)], device).store(LayerKv(*kv), *history)
    tokens = sum(count for _, count in spans)
    qkv = normal(device, dtype, tokens + 3, (heads + 2 * kv_heads) * size, seed=9)
    qkv[tokens:] = torch.nan
    norms = 1 + normal(device, dtype, 2, size) / 4 if head_norms else [None] * 2

    def layer(norms):
        return Layer(None, Projection(Unchanged(), None), *norms, window, None, None, None, None)

    plain, batch, expected_kv = Llama(config, None, None), Batch(jobs, device), kv.float().clone()
    plain._norm = lambda rows, gain: (
        rows if gain is None else Llama._norm(plain, rows, gain.float())
    )
    cos_sin = plain._cos_sin(batch.positions, dtype).float()
    arguments = LayerKv(*expected_kv), batch, qkv[:tokens].float(), cos_sin
    expected = plain._attend(layer(norms), *arguments)

    attention = Attention(config, rotations(config, torch.arange(2600, device=device)).to(dtype))
    indices = torch.tensor(attention.pack(jobs, len(qkv)), dtype=torch.int32, device=device)
    assert len(indices) <= attention.most_indices(len(qkv))
    found = attention(
        qkv, layer([n if n is None else n.clone() for n in norms]), LayerKv(*kv), indices
    )
    assert_close(found[:tokens], expected)
    assert torch.equal(kv.isnan(), expected_kv.isnan())
    assert_close(kv.nan_to_num(), expected_kv.nan_to_num())
