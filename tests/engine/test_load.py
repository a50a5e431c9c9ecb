"""Which path a checkpoint gets, and what is refused."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from sdcp.engine.base import EngineOptions, Job, UnsupportedModel
from sdcp.engine.load import _cuda_devices, load
from tests.support.engines import DEVICES
from tests.support.tiny_models import reference_logits, tiny_model

CPU = EngineOptions(device="cpu")


def refusal(folder, options=CPU):
    with pytest.raises(UnsupportedModel) as caught:
        load(folder, options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "config", "fused"),
    [
        ("llama", {}, True),
        ("llama", {"hidden_act": "gelu"}, False),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, False),
        ("gpt2", {}, False),
    ],
)
def test_what_the_fused_path_does_not_know_takes_the_general_one(
    device, family, config, fused, tmp_path
):
    folder, prompt = tiny_model(tmp_path, family, **config), list(range(256))
    scorer = load(folder, EngineOptions(device=device, kv_tokens=256))
    fused_path = "fused-cpu" if device == "cpu" else "fused-torch"
    assert scorer.path == (fused_path if fused else "general")
    logits = scorer.score([Job(0, 0, prompt, 256)])
    np.testing.assert_allclose(logits, reference_logits(folder, prompt), atol=2e-4)


def test_the_fused_cpu_path_imports_neither_torch_nor_the_packages_of_the_roles(tmp_path):
    script = """
import pathlib, sys
from sdcp.engine.base import EngineOptions, Job
from sdcp.engine.load import load
load(pathlib.Path(sys.argv[1]), EngineOptions(device="cpu")).score([Job(0, 0, [1], 1)])
assert not {"torch", "transformers", "cbor2", "pydantic", "grpc"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tiny_model(tmp_path)], check=True)


def test_the_context_ends_where_longrope_would_change_cached_keys(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    folder = tiny_model(tmp_path, "phi3", original_max_position_embeddings=32, rope_parameters=rope)
    scorer, prompt = load(folder, CPU), list(range(32))
    assert scorer.context == 32
    logits = scorer.score([Job(0, 0, prompt, 32)])
    np.testing.assert_allclose(logits, reference_logits(folder, prompt), atol=2e-4)


LLAMA4 = {"num_local_experts": 2, "intermediate_size_mlp": 32, "no_rope_layers": [1, 0]}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama4_text", {**LLAMA4, "head_dim": 16, "floor_scale": 17}),
        ("moshi", {"sliding_window": 16, "ffn_dim": 64}),
    ],
)
def test_a_job_late_in_a_batch_is_right_to_the_end_of_a_shortened_context(family, config, tmp_path):
    folder = tiny_model(tmp_path, family, **config)
    scorer, prompt = load(folder, CPU), list(range(16))
    logits = scorer.score([Job(0, 0, prompt[::-1], 0), Job(1, 0, prompt, 16)])
    np.testing.assert_allclose(logits, reference_logits(folder, prompt), atol=2e-4)
    assert scorer.context == 16


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("lfm2", {"full_attn_idxs": [1]}, "cannot be rolled back"),
        ("bloom", {}, "does not let its attention be replaced"),
        ("bert", {}, "is an encoder"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "other logits in a ragged batch"),
        ("gemma3", {"use_bidirectional_attention": True}, "not causal"),
    ],
)
def test_a_model_that_cannot_be_scored_correctly_is_refused(family, config, cause, tmp_path):
    assert cause in refusal(tiny_model(tmp_path, family, **config))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "is quantised"),
        ({"intermediate_size": 100}, "gate_proj.weight has shape (112, 64)"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"num_hidden_layers": 3}, "lacks the weights model.layers.2"),
    ],
)
def test_a_wrong_configuration_is_refused(change, cause, tmp_path):
    file = tiny_model(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert cause in refusal(tmp_path)


def test_damaged_files_are_named(tmp_path):
    assert "config.json is missing" in refusal(tmp_path)
    file = tiny_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    assert "model.safetensors is damaged or cut short" in refusal(tmp_path)
    file.write_text("version 1 of a pointer to a large file")
    assert "model.safetensors is damaged or cut short" in refusal(tmp_path)


def test_a_stored_head_wins_over_a_configuration_that_ties_it(tmp_path):
    file = tiny_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    save_file(tensors, file, {"format": "pt"})
    logits = load(tmp_path, CPU).score([Job(0, 0, [1, 2], 2)])
    np.testing.assert_allclose(logits, reference_logits(tmp_path, [1, 2]), atol=2e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (EngineOptions(dtype="int4"), "dtype int4 is none of"),
        (EngineOptions(device="tpu"), "device tpu is none of"),
        (EngineOptions(device=f"cuda:{torch.cuda.device_count()}"), "there is no device cuda:"),
        (EngineOptions(threads=-1), "cannot be negative"),
        (EngineOptions(device="cpu", kv_tokens=2**62), "too many blocks"),
    ],
)
def test_bad_options_are_refused(options, cause, tmp_path):
    assert cause in refusal(tiny_model(tmp_path), options)


def test_the_options_that_the_tuned_path_replaced_change_nothing(tmp_path):
    options = EngineOptions(device="cpu", cuda_graphs=True, flex_attention=True)
    assert load(tiny_model(tmp_path), options).path == "fused-cpu"


@pytest.mark.parametrize(("visible", "warns"), [("0", True), ("", False)])
def test_a_driver_that_torch_cannot_use_is_reported(visible, warns, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("ctypes.CDLL", lambda name: None)  # stands in for an old driver
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("sdcp.engine.load._cuda_devices", _cuda_devices.__wrapped__)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert load(tiny_model(tmp_path), EngineOptions()).device == "cpu"
    assert ("needs driver 580 or later" in caplog.text) == warns
