"""The tuned path as a whole, beyond the contract suite that it also passes."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from sdcp._native import sampling
from sdcp.engine.base import Coupling, Drafts, EngineOptions, Job
from sdcp.engine.torch import llama
from sdcp.engine.torch.tuned import attention, model, picks
from sdcp.models import Checkpoint
from tests.support.engines import KERNEL_DEVICES, load_path, needs_cuda
from tests.support.tiny_models import reference_logits, tiny_model

each_device = pytest.mark.parametrize("device", KERNEL_DEVICES)
on_cuda = pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_cuda)])

TOKENS = np.random.default_rng(0).integers(256, size=2600).tolist()
COUPLING = Coupling(bytes(range(32)), 3, 1500, 100, 950)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=2600)


def tuned(device, folder, **options):
    return load_path(f"fused-torch:{device}+tuned", folder, **options)


def coupled_job(*fields):
    job = Job(*fields)
    job.coupling = COUPLING
    return job


def host_pick(row, position):
    key, prompt_tokens, *profile = COUPLING
    return sampling.draft_coupled(row, sampling.Profile(*profile), key, position - prompt_tokens)


@each_device
@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen2", "float32"), ("qwen3", "float16"), ("mistral", "float32")]
)
def test_each_family_gives_the_logits_of_transformers(device, family, dtype, tmp_path):
    folder = tiny_model(tmp_path, family)
    logits = tuned(device, folder, dtype=dtype).score([Job(0, 0, TOKENS[:19], 19)])
    expected = reference_logits(folder, TOKENS[:19])
    np.testing.assert_allclose(logits, expected, atol=2e-4 if dtype == "float32" else 0.1)


@on_cuda
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_every_graph_was_captured_at_the_start(device, dtype, error, folder, monkeypatch):
    engine = tuned(device, folder, dtype=dtype, kv_tokens=8192)
    expected, runs, run = reference_logits(folder, TOKENS), [], model.TunedLlama._run
    monkeypatch.setattr(model.TunedLlama, "_run", lambda *args: runs.append(1) or run(*args))
    engine.score([Job(0, 0, TOKENS[:500], 0)])
    for count in [*model.GRAPH_TOKENS, 3, 17, 2049]:
        rows = min(count, 20)
        logits = engine.score([Job(0, 500, TOKENS[500 : 500 + count], rows)])
        assert (logits - expected[500 + count - rows : 500 + count]).std() < error
        assert len(runs) == (count > 2048)


@each_device
def test_a_pass_picks_by_rule_192_for_the_jobs_that_ask(device, folder):
    engine = tuned(device, folder, device_logits=True)
    logits = engine.score([Job(0, 0, TOKENS[:4], 1), coupled_job(1, 0, TOKENS[:6], 2)])
    rows = np.asarray(logits)
    assert logits.best()[0].tolist() == rows.argmax(1).tolist()
    assert logits[1:].coupled(COUPLING) == [host_pick(rows[1], 5)[0], host_pick(rows[2], 6)[0]]
    assert logits.coupled(COUPLING) is logits[1:].coupled(COUPLING._replace(top_k=3)) is None


@each_device
def test_a_draft_is_what_its_steps_give_one_by_one(device, folder):
    engine, texts = tuned(device, folder), [TOKENS[:3], TOKENS[3:18], TOKENS[20:22]]
    jobs = [
        coupled_job(0, 0, [*texts[0], 0], 2),
        Job(1, 0, [*texts[1], 0, 0], 3),
        Job(2, 0, texts[2], 0),
    ]
    drafted = iter(engine.score_drafting(jobs).tolist())
    for job, text in zip(jobs, texts, strict=True):
        for _ in range(job.rows):
            row = reference_logits(folder, text)[-1]
            expected = host_pick(row, len(text)) if job.coupling else sampling.draft_greedy(row)
            assert next(drafted) == pytest.approx(list(expected), abs=1e-3)
            text.append(expected[0])
    assert next(drafted, None) is None
    jobs = [Job(number, len(text) - 1, text[-1:], 1) for number, text in enumerate(texts)]
    expected = [reference_logits(folder, text)[-1] for text in texts]
    np.testing.assert_allclose(engine.score(jobs), expected, atol=2e-4)


def without_a_compiler(*args, **kwargs):
    raise RuntimeError("Failed to find C compiler.")


def skipping(name):
    def launch(kernel, *args, **meta):
        if kernel.fn.__name__ != name:
            real(kernel, *args, **meta)

    real = attention.launch
    return launch


@each_device
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("module", "name", "fault", "cause"),
    [
        (attention, "launch", without_a_compiler, "Failed to find C compiler"),
        (attention, "launch", skipping("_store"), "logits in pass 0 are off by nan"),
        (attention, "_NO_WINDOW", 2, "logits in pass"),
        (picks, "launch", skipping("_choose"), "it picks the tokens"),
    ],
    ids=["no compiler", "no store", "wrong window", "no noise"],
)
def test_the_plain_path_serves_if_the_tuned_one_is_broken(
    device, module, name, fault, cause, folder, monkeypatch, caplog
):
    monkeypatch.setattr(module, name, fault)
    options = EngineOptions(kv_tokens=512, device_logits=False)
    engine = llama.load(Checkpoint(folder), options, device)
    (record,) = (each for each in caplog.records if each.levelname == "ERROR")
    assert cause in record.message and "SLOWER" in record.message
    assert not isinstance(engine, Drafts) and engine.engine == "builtin, plain path"
    logits = engine.score([Job(0, 0, TOKENS[:9], 9)])
    np.testing.assert_allclose(logits, reference_logits(folder, TOKENS[:9]), atol=2e-4)


@on_cuda
def test_a_snapshot_outlasts_its_blocks(device, folder):
    engine = tuned(device, folder, kv_tokens=32)
    engine.score([Job(0, 0, TOKENS[:32], 0)])
    expected, found = (memoryview(bytearray(2 * engine.block_bytes)) for _ in range(2))
    for key in (0, 1):
        engine.pin(key, 0, key)
        engine.read_block(key, expected[key * engine.block_bytes :][: engine.block_bytes])
    finish = engine.snapshot_blocks([0, 1])
    for key in (0, 1):
        engine.unpin(key)
    engine.score([Job(0, 0, TOKENS[100:132], 0)])
    finish(found)
    assert found == expected and any(found)


@on_cuda
def test_a_pass_without_rows_waits_for_the_device_too(device, folder):
    engine = tuned(device, folder, device_logits=True)
    with engine._kv.running():
        torch.cuda._sleep(1 << 28)
        engine.score([Job(0, 0, [1], 0)])
        assert torch.cuda.current_stream().query()


FAILING = """
import sys, torch
from pathlib import Path
from sdcp.engine.base import EngineLost, EngineOptions, Job
from sdcp.engine.torch_engine import load
engine = load(Path(sys.argv[1]), EngineOptions(device="cuda", kv_tokens=64, tuned=False))
try:
    torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].cpu()
except RuntimeError:
    pass
try:
    engine.score([Job(0, 0, [1], 1)])
except EngineLost as error:
    print(error)
"""


@on_cuda
def test_a_failed_assertion_on_the_device_loses_the_engine(device, folder):
    result = subprocess.run([sys.executable, "-c", FAILING, folder], capture_output=True, text=True)
    assert "cuda:0 has failed: CUDA error" in result.stdout, result.stderr
