"""What every `SharedKv` must do."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from sdcp._native import kernels
from sdcp.engine.base import Job, SharedKv
from tests.support.engines import FUSED_PATHS, GENERAL_PATHS, TUNED_PATHS, load_path
from tests.support.tiny_models import TOKENIZER_SIZE, tiny_model

BLOCK = 16
BLOCKS = 12
CONTEXT = 70
FIXTURES = Path(__file__).parent / "fixtures"
VECTOR_PATHS = [f"fused-cpu:{name}" for name in kernels.instruction_sets() if name != "portable"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One layer has a window that reaches across blocks, and a head fills no whole SIMD line."""
    return tiny_model(
        tmp_path_factory.mktemp("model"),
        "qwen3",
        context=CONTEXT,
        use_sliding_window=True,
        sliding_window=20,
        max_window_layers=1,
    )


@pytest.fixture(params=FUSED_PATHS + TUNED_PATHS + GENERAL_PATHS)
def path(request):
    return request.param


@pytest.fixture
def scorer(path, folder):
    return load_path(path, folder, kv_tokens=BLOCKS * BLOCK)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(TOKENIZER_SIZE, size=count).tolist()


def recomputed(scorer, sequence, rows):
    logits = scorer.score([Job(-1, 0, sequence, rows)])
    scorer.release(-1)
    return logits


def assert_same(scorer, logits, expected, atol=2e-4):
    np.testing.assert_allclose(logits, expected, 0, 0 if scorer.path == "fused-cpu" else atol)


def assert_free(scorer, count):
    jobs = [Job(1000 + extra, 0, [1], 0) for extra in range(count + 1)]
    with pytest.raises(ValueError, match="blocks of KV"):
        scorer.score(jobs)
    scorer.score(jobs[:count])
    for job in jobs:
        scorer.release(job.sequence)


def publish(scorer, prompt):
    """Leaves the prompt's full blocks held by the keys 0, 1 and so on, and by nothing else."""
    scorer.score([Job(-1, 0, prompt, 0)])
    keys = range(len(prompt) // BLOCK)
    for key in keys:
        scorer.pin(key, -1, key)
    scorer.release(-1)
    return keys


@pytest.mark.parametrize("kept", [0, 1])
def test_attached_blocks_give_the_logits_of_recomputed_ones(scorer, kept):
    assert isinstance(scorer, SharedKv)
    prompt = tokens(55)
    keys = publish(scorer, prompt)
    scorer.score([Job(0, 0, prompt[:BLOCK] + tokens(20, seed=1), 0)])
    scorer.attach(0, kept, keys[kept:])
    assert_free(scorer, BLOCKS - 3 - kept)
    assert_same(scorer, scorer.score([Job(0, 48, prompt[48:], 7)]), recomputed(scorer, prompt, 7))


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "int8"])
def test_bytes_move_between_engines_through_unaligned_buffers(path, folder, dtype):
    source, copy = (load_path(path, folder, dtype=dtype, kv_tokens=n) for n in (128, 256))
    assert (source.kv_layout, source.block_bytes) == (copy.kv_layout, copy.block_bytes)
    prompt = tokens(40)
    copy.score([Job(5, 0, [1], 0)])  # so that the engines' blocks have other numbers
    for key in publish(source, prompt):
        buffer = memoryview(bytearray(source.block_bytes + 1))[1:]
        source.read_block(key, buffer)
        copy.write_block(key, buffer.toreadonly())
    for engine in (source, copy):
        engine.attach(0, 0, [0, 1])
    ours, theirs = (engine.score([Job(0, 32, prompt[32:], 8)]) for engine in (copy, source))
    assert_same(copy, ours, theirs)
    assert_same(copy, ours, recomputed(copy, prompt, 8), atol=2e-4 if dtype == "auto" else 0.5)


def test_sharers_never_disturb_each_other_and_nothing_leaks(scorer):
    prompt = tokens(32)
    keys = publish(scorer, prompt)
    for sequence in range(3):
        scorer.attach(sequence, 0, keys)
    for key in keys:
        scorer.unpin(key)
    assert_free(scorer, BLOCKS - 2)
    tails = [tokens(5, seed) for seed in (1, 2, 3)]
    scorer.score([Job(0, 32, tails[0], 0), Job(1, 16, tails[1], 0), Job(2, 32, tails[2], 0)])
    scorer.release(2)
    assert_free(scorer, BLOCKS - 4)
    logits = scorer.score([Job(0, 37, [9], 1), Job(1, 21, [9], 1)])
    assert_same(scorer, logits[:1], recomputed(scorer, [*prompt, *tails[0], 9], 1))
    assert_same(scorer, logits[1:], recomputed(scorer, [*prompt[:16], *tails[1], 9], 1))
    scorer.release(0)
    assert_free(scorer, BLOCKS - 2)
    scorer.release(1)
    assert_free(scorer, BLOCKS)


def test_a_shared_block_serves_the_pass_in_which_its_last_holder_drops_it(scorer):
    publish(scorer, tokens(16))
    for sequence in (0, 1):
        scorer.attach(sequence, 0, [0])
    jobs = [Job(sequence, 0, [1], 0) for sequence in range(BLOCKS)]
    with pytest.raises(ValueError, match="needs 13 blocks"):
        scorer.score(jobs)
    scorer.unpin(0)
    scorer.score(jobs)
    assert_free(scorer, 0)


def test_a_freed_block_of_nonsense_does_not_harm_its_next_holder(scorer):
    expected = recomputed(scorer, [1, 2, 3], 3)
    scorer.write_block(0, memoryview(b"\xff" * scorer.block_bytes))  # NaN in every dtype
    scorer.unpin(0)
    assert np.isfinite(expected).all()
    assert_same(scorer, recomputed(scorer, [1, 2, 3], 3), expected)


def test_misuse_is_refused_and_changes_nothing(scorer):
    prompt, size = tokens(40), scorer.block_bytes
    expected = recomputed(scorer, prompt, 1)
    scorer.score([Job(0, 0, prompt[:-1], 0)])
    scorer.pin(7, 0, 0)
    scorer.pin(8, 0, 1)
    scorer.unpin(8)
    scorer.score([Job(1 + extra, 0, [1], 0) for extra in range(BLOCKS - 3)])
    buffer = memoryview(bytearray(2 * size))
    for call, arguments, cause in [
        (scorer.pin, (7, 0, 1), "already holds"),
        (scorer.pin, (9, 0, 2), "no full block 2"),
        (scorer.pin, (9, 0, -1), "no full block -1"),
        (scorer.pin, (9, 99, 0), "no full block 0"),
        (scorer.unpin, (8,), "holds no block"),
        (scorer.attach, (0, 0, [7, 9]), "holds no block"),
        (scorer.attach, (0, 3, [7]), "has 2 full blocks"),
        (scorer.attach, (0, -1, [7]), "has 2 full blocks"),
        (scorer.attach, (0, 1, [7] * 4), "exceed the context"),
        (scorer.read_block, (9, buffer[:size]), "holds no block"),
        (scorer.read_block, (7, buffer), "contiguous bytes"),
        (scorer.read_block, (7, buffer[::2]), "contiguous bytes"),
        (scorer.read_block, (7, buffer[:size].toreadonly()), "read-only"),
        (scorer.write_block, (7, buffer[:size]), "already holds"),
        (scorer.write_block, (9, buffer[1:size]), "contiguous bytes"),
        (scorer.write_block, (9, buffer[:size]), "are in use"),
        (scorer.score, ([Job(0, 15, [1], 1)],), "in a shared block"),
        (scorer.score, ([Job(0, 17, [1], 1)],), "in a shared block"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call(*arguments)
    assert_same(scorer, scorer.score([Job(0, 39, prompt[-1:], 1)]), expected)
    for sequence in range(BLOCKS):
        scorer.release(sequence)
    scorer.unpin(7)
    assert_free(scorer, BLOCKS)


def test_precision_and_layout_tell_apart_engines_whose_bytes_differ(folder, tmp_path):
    paths = [path for path in FUSED_PATHS + GENERAL_PATHS if isinstance(path, str)]
    paths = [path for path in paths if path not in VECTOR_PATHS[1:]]
    changed = shutil.copytree(folder, tmp_path / "changed")
    config = json.loads((folder / "config.json").read_text()) | {"rms_norm_eps": 0.1}
    (changed / "config.json").write_text(json.dumps(config))
    scorers = [
        load_path(path, folder, dtype=dtype) for path in paths for dtype in ("auto", "bfloat16")
    ]
    assert len({scorer.precision for scorer in scorers}) == len(scorers)
    scorers += [load_path(path, changed) for path in paths]
    assert len({scorer.kv_layout for scorer in scorers}) == len(scorers)


def test_engines_that_compute_alike_have_one_precision_and_layout(tmp_path):
    halved = tiny_model(tmp_path, dtype="bfloat16")
    paths = VECTOR_PATHS or ["fused-cpu:portable"]
    alike = [
        load_path(path, halved, dtype=dtype, threads=threads)
        for path in paths
        for dtype, threads in [("auto", 1), ("float32", 2), ("bfloat16", 1)]
    ]
    assert len({(scorer.precision, scorer.kv_layout) for scorer in alike}) == 1
    logits = {scorer.score([Job(0, 0, list(range(20)), 4)]).tobytes() for scorer in alike}
    assert len(logits) == 1
    for dtype in ("int8", "float16"):
        other = load_path(paths[0], halved, dtype=dtype)
        assert other.precision != alike[0].precision and other.kv_layout != alike[0].kv_layout


@pytest.mark.parametrize(
    ("path", "dtype", "file"),
    [
        ("fused-cpu:portable", "auto", "kv-cpu-float32-v1.bin"),
        ("fused-cpu:portable", "int8", "kv-cpu-float16-v1.bin"),
        ("fused-torch:cpu", "auto", "kv-torch-float32-v1.bin"),
        ("general:cpu", "auto", "kv-torch-float32-v1.bin"),
    ],
)
def test_a_stored_block_still_means_what_it_did(path, dtype, file, folder):
    """If this fails, raise the path's LAYOUT_VERSION and store new blocks."""
    scorer = load_path(path, folder, dtype=dtype)
    assert scorer.kv_layout.split()[1] == "v1"
    scorer.write_block(0, memoryview((FIXTURES / file).read_bytes()))
    scorer.attach(0, 0, [0])
    expected = recomputed(scorer, list(range(20)), 4)
    np.testing.assert_allclose(scorer.score([Job(0, 16, [16, 17, 18, 19], 4)]), expected, atol=0.02)
