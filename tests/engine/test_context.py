"""Stretched and capped contexts, and image-text models, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sdcp.engine.base import EngineOptions, Job
from sdcp.engine.load import load
from sdcp.models import Checkpoint
from tests.support.engines import FUSED_PATHS, GENERAL_PATHS, load_path
from tests.support.tiny_gguf import tiny_gguf
from tests.support.tiny_models import reference_logits, tiny_model

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32}
LINEAR = {"type": "linear", "factor": 3}
TOKENS = np.random.default_rng(0).integers(250, size=128).tolist()


def amend(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"rope_scaling": YARN}, 128),
        ({"rope_parameters": YARN, "rope_scaling": None}, 128),
        ({"rope_parameters": {"rope_type": "default"}, "rope_scaling": YARN}, 128),
        ({"rope_scaling": {"type": "yarn", "factor": 2.5}}, 100),
        ({"rope_scaling": YARN, ORIGINAL: 20}, 80),
        ({"rope_scaling": YARN, "max_position_embeddings": 128}, 128),
        ({"rope_scaling": YARN, "max_position_embeddings": 500}, 500),
        ({"rope_scaling": LINEAR}, 120),
        ({"rope_scaling": LINEAR, "model_type": "gemma3_text"}, 40),
        *(
            ({"rope_scaling": YARN | {"rope_type": k}}, 40)
            for k in ("dynamic", "llama3", "longrope")
        ),
        *(({"rope_scaling": YARN | {"factor": f}}, 40) for f in (None, "4", 0.5, float("nan"))),
        ({"rope_scaling": YARN | {"factor": 1e300}}, 2**31 - 1),
        ({"rope_parameters": {"sliding_attention": {}, "full_attention": YARN, "x": None}}, 128),
        ({"text_config": {"max_position_embeddings": 32, "rope_scaling": YARN}}, 128),
    ],
)
def test_the_context_follows_the_scaling(config, context, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 40} | config))
    assert Checkpoint(tmp_path).context == context


@pytest.mark.parametrize(("rope", "context"), [(YARN, 128), (LINEAR, 96)])
@pytest.mark.parametrize("path", FUSED_PATHS + GENERAL_PATHS)
def test_logits_match_to_the_end_of_a_stretched_context(path, rope, context, tmp_path):
    folder = amend(tiny_model(tmp_path, "qwen2", context=32), rope_scaling=rope)
    scorer, prompt = load_path(path, folder, dtype="float32"), TOKENS[:context]
    assert scorer.context == context
    logits = scorer.score([Job(0, 0, prompt, context)])
    np.testing.assert_allclose(logits, reference_logits(folder, prompt), atol=3e-4)


def test_so_do_those_of_a_model_that_scales_only_some_layers(tmp_path):
    rope = {"sliding_attention": {"rope_type": "default"}, "full_attention": dict(YARN)}
    folder = tiny_model(tmp_path, "gemma3", context=32, rope_parameters=rope)
    logits = load(folder, EngineOptions("cpu")).score([Job(0, 0, TOKENS, 128)])
    np.testing.assert_allclose(logits, reference_logits(folder, TOKENS), atol=3e-4)


def test_a_gguf_files_scaling_stretches_its_context(tmp_path):
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 256}
    metadata = {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
    tiny_gguf(file := tmp_path / "m.gguf", metadata=metadata)
    assert Checkpoint(file).context == load(file, EngineOptions("cpu")).context == 1024


@pytest.mark.parametrize("path", FUSED_PATHS + GENERAL_PATHS)
def test_a_cap_shortens_the_context_and_the_kv(path, tmp_path):
    folder = tiny_model(tmp_path)
    whole, capped = (load_path(path, folder, max_model_len=n, kv_tokens=0) for n in (999, 64))
    assert (whole.context, capped.context) == (256, 64)
    assert capped.blocks < whole.blocks or "cuda" in path


TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 259}
TEXT |= {"max_position_embeddings": 128, "initializer_range": 0.2, "pad_token_id": None}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
PIXTRAL = VISION | {"model_type": "pixtral", "head_dim": 8}
QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
MINISTRAL = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1, "rope_theta": 1e4}}
WRAPPERS = {
    "mistral3": ("mistral3", {"model_type": "mistral"}, PIXTRAL, "fused-cpu"),
    "ministral3": ("mistral3", {"model_type": "ministral3", **MINISTRAL}, PIXTRAL, "general"),
    "llava": ("llava", {"model_type": "llama"}, VISION, "fused-cpu"),
    "gemma3": ("gemma3", {"sliding_window": 9}, VISION, "general"),
    "qwen2_5_vl": ("qwen2_5_vl", MROPE, QWEN | {"out_hidden_size": 64}, "general"),
    "qwen3_vl": ("qwen3_vl", MROPE, QWEN | {"out_hidden_size": 64}, "general"),
}


def save_wrapper(folder, name, tied):
    """Saves a seeded image-text model, and returns transformers' logits of TOKENS for it."""
    family, text, vision, _ = WRAPPERS[name]
    parts = json.loads(json.dumps({"text_config": TEXT | text, "vision_config": vision}))
    config = transformers.AutoConfig.for_model(family, **parts, tie_word_embeddings=tied)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    with torch.inference_mode():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def assert_scores(folder, expected):
    scorer = load(folder, EngineOptions("cpu"))
    first = scorer.score([Job(1, 0, [3] * 7, 0), Job(0, 0, TOKENS[:70], 70)])
    rest = scorer.score([Job(1, 7, [4], 0), Job(0, 70, TOKENS[70:], 58)])
    np.testing.assert_allclose(np.concatenate([first, rest]), expected, atol=5e-4)
    return scorer


@pytest.mark.parametrize("name", WRAPPERS)
def test_an_image_text_models_language_model_matches(name, tmp_path):
    scorer = assert_scores(tmp_path, save_wrapper(tmp_path, name, tied=False))
    assert (scorer.path, scorer.context) == (WRAPPERS[name][-1], 128)


def test_a_head_that_only_the_wrapper_ties_is_found(tmp_path):
    scorer = assert_scores(tmp_path, save_wrapper(tmp_path, "mistral3", tied=True))
    assert scorer.path == "fused-cpu"


def test_the_newer_names_of_a_wrappers_tensors_are_read(tmp_path):
    expected, file = save_wrapper(tmp_path, "mistral3", tied=False), tmp_path / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    stored["lm_head.weight"] = stored.pop("language_model.lm_head.weight")
    old, new = "language_model.model.", "model.language_model."
    save_file({name.replace(old, new): each for name, each in stored.items()}, file)
    assert assert_scores(tmp_path, expected).path == "fused-cpu"
