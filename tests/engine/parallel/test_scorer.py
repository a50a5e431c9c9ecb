"""Several ranks against one. Each engine starts processes that import torch, so most are `full`."""

import ipaddress
import os
import signal
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace
from subprocess import PIPE, Popen

import numpy as np
import psutil
import pytest
import torch

import sdcp.engine.parallel.scorer
from sdcp.engine.base import EngineLost, EngineOptions, Job, Spread, UnsupportedModel
from sdcp.engine.llama.config import parse
from sdcp.engine.llama.weights import load_weights
from sdcp.engine.load import load
from sdcp.engine.parallel import ranks
from sdcp.models.checkpoint import Checkpoint
from tests.support.engines import load_path
from tests.support.tiny_models import NEAR_TIE, assert_greedy, tiny_model

TWO = EngineOptions(device="cpu", threads=2, kv_tokens=512, device_logits=False, tensor_parallel=2)
TOKENS = np.random.default_rng(0).integers(256, size=60).tolist()
UNEVEN = {"hidden_size": 60, "intermediate_size": 67, "vocab": 301}
UNEVEN |= {"num_attention_heads": 10, "num_key_value_heads": 5}
MODELS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, **UNEVEN}),
    "tied": ("qwen2", {"dtype": "bfloat16", "num_attention_heads": 8, "num_key_value_heads": 4}),
    "norms": ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
}

full = pytest.mark.full
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def model(folder, name):
    family, config = MODELS[name]
    return tiny_model(folder, family, **config)


def followers(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            found += [child] if "sdcp.engine.parallel.ranks" in " ".join(child.cmdline()) else []
    return found


def ragged_logits(scorer):
    """Prefills, rounds that are partly rejected, a pass with no rows, and a shared prefix."""
    last = scorer.vocab - 1
    rows = [scorer.score([Job(1, 0, [last] * 7, 0)])]
    rows.append(scorer.score([Job(1, 7, [0, last // 2], 2), Job(0, 0, TOKENS[:21], 21)]))
    for start in range(21, len(TOKENS), 3):
        proposed = Job(0, start, [*TOKENS[start : start + 3], 9, 9], 5)
        rows.append(scorer.score([proposed, Job(1, 7, [4], 1)]))
    scorer.pin(0, 0, 0)
    scorer.release(0)
    scorer.attach(2, 0, [0])
    rows.append(scorer.score([Job(2, 16, [5, 6], 2)]))
    return np.concatenate([np.asarray(each) for each in rows])


def greedy(scorer, prompt, count):
    tokens, start = list(prompt), 0
    for _ in range(count):
        logits, start = scorer.score([Job(9, start, tokens[start:], 1)]), len(tokens)
        tokens.append(int(np.asarray(logits).argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("name", "count", "how"),
    [
        ("biases", 2, "kernels"),
        pytest.param("tied", 3, "kernels", marks=full),
        pytest.param("norms", 2, "cpu", marks=full),
        *(pytest.param(name, 2, "cuda", marks=two_gpus) for name in MODELS),
    ],
)
def test_ranks_score_as_one_device_does(name, count, how, tmp_path):
    folder, device = model(tmp_path, name), "cuda" if how == "cuda" else "cpu"
    options = replace(TWO, device=device, dtype="float32", tensor_parallel=count)
    options = replace(options, device_logits=True)
    if how == "cpu":  # the code that a GPU runs, but for NCCL
        scorer = sdcp.engine.parallel.scorer.load(
            Checkpoint(folder), options, ["cpu"] * count, packed=False
        )
    else:
        scorer = load(folder, options)
    with closing(scorer):
        assert isinstance(scorer, Spread) and len(followers()) == count - 1
        one = load_path(f"fused-torch:{device}", folder, dtype="float32")
        np.testing.assert_allclose(ragged_logits(scorer), ragged_logits(one), atol=2e-4)
        assert_greedy(folder, TOKENS[:5], greedy(scorer, TOKENS[:5], 12))
        with pytest.raises(ValueError, match="outside the vocabulary"):
            scorer.score([Job(3, 0, [scorer.vocab], 1)])

        assert (scorer.kv_layout == one.kv_layout) == (how != "kernels")
        assert scorer.kv_layout != load_path("fused-cpu:portable", folder).kv_layout
        for source, copy in ((scorer, one), (one, scorer)):
            block = memoryview(bytearray(source.block_bytes))
            source.read_block(0, block)
            copy.write_block(1, block.toreadonly())
            copy.attach(3, 0, [1])
            logits = copy.score([Job(3, 16, [5, 6], 2)])
            np.testing.assert_allclose(logits, source.score([Job(2, 16, [5, 6], 2)]), atol=2e-4)

        if device == "cpu":
            sockets = [each for rank in followers() for each in rank.net_connections()]
            assert sockets and all(ipaddress.ip_address(s.laddr.ip).is_loopback for s in sockets)
    assert not followers()
    with pytest.raises(EngineLost, match="closed"):
        scorer.score([Job(4, 0, [1], 1)])


@pytest.mark.parametrize("name", MODELS)
def test_each_weight_of_a_matrix_is_read_by_one_rank(name, tmp_path):
    checkpoint = Checkpoint(model(tmp_path, name))
    config, process = parse(checkpoint.config), psutil.Process()
    matrices = [tensor for tensor in checkpoint.tensors.values() if len(tensor.shape) == 2]
    readers = {tensor: np.zeros(tensor.shape, int) for tensor in matrices}
    for rank in range(2):
        cuts = []
        load_weights(checkpoint, config, cuts.extend, list, rank, 2)
        before = process.io_counters().read_chars
        held = sum(cut.read().nbytes for cut in cuts)
        assert process.io_counters().read_chars - before < held + 4096
        assert held < 0.6 * (tmp_path / "model.safetensors").stat().st_size
        for cut in cuts:
            readers[cut.tensor][np.ix_(cut.rows, cut.columns)] += 1
    assert all((counts == 1).all() for counts in readers.values())


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"tensor_parallel": 3}, "too few heads of KV for each rank to get one: 2"),
        ("llama", {"tensor_parallel": 0}, "must be at least 1"),
        ("gpt2", {}, r"\(model type gpt2\) needs the general one"),
    ],
)
def test_what_cannot_be_split_is_refused(family, options, cause, tmp_path):
    with pytest.raises(UnsupportedModel, match=cause):
        load(tiny_model(tmp_path, family), replace(TWO, **options))
    assert not followers()


def test_ranks_past_the_last_gpu_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("sdcp.engine.load._cuda_devices", lambda: 2)
    with pytest.raises(UnsupportedModel, match="needs cuda:1 to cuda:2, and torch sees 2"):
        load(tiny_model(tmp_path), replace(TWO, device="cuda:1"))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=full), pytest.param("cuda", marks=two_gpus)]
)
def test_a_pass_that_waits_for_a_frozen_rank_gives_up(device, tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "SILENCE_S", 2.0)
    with closing(load(tiny_model(tmp_path), replace(TWO, device=device))) as scorer:
        scorer.score([Job(0, 0, [1], 1)])
        followers()[0].suspend()
        with pytest.raises(EngineLost, match="rank 1 was silent for 2 s"):
            scorer.score([Job(0, 1, [1], 1)])
        assert scorer.lost.done()


@full
def test_the_failure_of_a_rank_to_load_is_named(tmp_path):
    """The file loses its end once it has been checked, and with it weights of the last rank."""
    checkpoint = Checkpoint(tiny_model(tmp_path))
    head = checkpoint.tensors["lm_head.weight"]
    short = tmp_path / "short"
    short.write_bytes(head.file.read_bytes()[: head.offset + 4 * np.prod(head.shape) - 1])
    checkpoint.tensors["lm_head.weight"] = head._replace(file=short)
    with pytest.raises(EngineLost, match=r"rank 1 failed: .*short has been cut short"):
        sdcp.engine.parallel.scorer.load(checkpoint, TWO, ["cpu", "cpu"], packed=True)
    assert not followers() and "sdcp-ranks" not in [each.name for each in threading.enumerate()]


def is_past_its_start(rank):
    """It then ignores SIGTERM."""
    with open(f"/proc/{rank.pid}/status") as status:
        ignored = int(status.read().partition("SigIgn:")[2].split()[0], 16)
    return ignored >> (signal.SIGTERM - 1) & 1


@pytest.mark.parametrize("frozen", [False, True])
def test_ranks_die_with_their_parent(frozen):
    script = (
        "from sdcp.engine.parallel.ranks import Ranks; ranks = Ranks(2); print(flush=True); input()"
    )
    with Popen([sys.executable, "-c", script], stdin=PIPE, stdout=PIPE) as parent:
        parent.stdout.readline()
        (rank,) = followers(parent.pid)
        while not is_past_its_start(rank):
            time.sleep(0.01)
        if frozen:
            rank.suspend()
        os.kill(parent.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while rank.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@full
@pytest.mark.models
def test_two_ranks_of_a_real_model_choose_the_tokens_of_one():
    from sdcp.models import Tokenizer, locate

    folder = locate("HuggingFaceTB/SmolLM2-360M-Instruct")
    prompt = Tokenizer.load(folder).encode("The three primary colours of light are")
    with closing(load(folder, TWO)) as scorer:
        tokens = greedy(scorer, prompt, 16)
    one = load(folder, replace(TWO, tensor_parallel=1))
    rows = one.score([Job(0, 0, prompt + tokens[:-1], len(tokens))])
    assert (rows.max(1) - rows[range(len(tokens)), tokens]).max() <= NEAR_TIE
