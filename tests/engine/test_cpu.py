import numpy as np
import psutil
import pytest
from safetensors.torch import load_file, save_file

from sdcp._native import kernels
from sdcp.engine.base import Job
from tests.support.engines import load_path
from tests.support.tiny_models import tiny_model

# More than the kernels take in one batch.
TOKENS = np.random.default_rng(0).integers(256, size=300).tolist()
PATHS = [f"fused-cpu:{name}" for name in kernels.instruction_sets()]
MODELS = {
    "llama": {"num_key_value_heads": 4},
    "mistral": {"sliding_window": 37},
    "qwen3": {"num_attention_heads": 7, "num_key_value_heads": 1},
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    place = tmp_path_factory.mktemp("model")
    return tiny_model(place, request.param, context=512, **MODELS[request.param])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize("path", PATHS)
def test_logits_are_bit_identical_for_any_batch_chunking_and_threads(path, dtype, folder):
    alone = load_path(path, folder, dtype=dtype, threads=1)
    rows = [alone.score([Job(0, at, [token], 1)]) for at, token in enumerate(TOKENS)]
    expected = np.concatenate(rows).view(np.uint32)
    random = np.random.default_rng(1)
    for threads, longest in [(2, 9), (3, 40), (5, 2000)]:
        scorer, start = load_path(path, folder, dtype=dtype, threads=threads), 0
        while start < len(TOKENS):
            kept = TOKENS[start : start + random.integers(longest // 5, longest) + 1]
            rejected = [7] * random.integers(4)
            wanted = random.integers(1, len(kept) + 1)
            before, after = ([1] * random.integers(1, 12) for _ in range(2))
            ours = Job(0, start, kept + rejected, wanted + len(rejected))
            logits = scorer.score([Job(1, 0, before, 1), ours, Job(2, 0, after, 0)])
            start += len(kept)
            actual = logits[1 : 1 + wanted].view(np.uint32)
            np.testing.assert_array_equal(actual, expected[start - wanted : start])


@pytest.mark.parametrize("path", [*PATHS, "fused-torch:cpu"])
def test_a_nan_left_in_a_block_does_not_reach_its_next_owner(path, tmp_path):
    file = tiny_model(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.embed_tokens.weight"][0] = float("nan")
    save_file(tensors, file)
    scorer = load_path(path, tmp_path)
    assert np.isnan(scorer.score([Job(0, 0, [0] * 32, 1)])).all()
    scorer.release(0)
    assert np.isfinite(scorer.score([Job(1, 0, [1, 2], 2), Job(2, 0, [1, 2, 3], 3)])).all()


def test_kv_memory_is_committed_only_as_it_is_used(tmp_path):
    folder, process = tiny_model(tmp_path), psutil.Process()
    before = process.memory_info()
    scorer = load_path(PATHS[0], folder, kv_tokens=4_000_000)
    for sequence in range(1000):
        scorer.score([Job(sequence, 0, TOKENS[:200], 0)])
        scorer.release(sequence)
    after = process.memory_info()
    assert after.vms - before.vms > 1 << 30
    assert after.rss - before.rss < 50 << 20
