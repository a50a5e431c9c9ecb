"""Every path against plain transformers."""

import json

import numpy as np
import pytest
import transformers

from sdcp.engine.base import EngineOptions, Job
from sdcp.engine.load import load
from sdcp.models.hub import locate
from tests.support.engines import DEVICES, FUSED_PATHS, GENERAL_PATHS, load_path
from tests.support.tiny_models import (
    FAMILIES,
    assert_greedy,
    reference_greedy,
    reference_logits,
    tiny_model,
)

TOKENS = np.random.default_rng(0).integers(256, size=60).tolist()
SHORT_TRAINING = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}

FUSED = {
    **{family: (family, {}) for family in ("llama", "qwen2", "qwen3", "mistral")},
    "bfloat16": ("llama", {"dtype": "bfloat16", "tie_word_embeddings": True}),
    "float16": ("qwen3", {"dtype": "float16"}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3-biases": ("qwen3", {"attention_bias": True}),
    "mixed-windows": ("qwen2", WINDOWED),
    "no-window": ("mistral", {"sliding_window": None}),
    "odd-sizes": (
        "llama",
        {
            "hidden_size": 42,
            "intermediate_size": 67,
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
        },
    ),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **SHORT_TRAINING}}),
    "llama3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **SHORT_TRAINING,
            }
        },
    ),
}
GENERAL = {
    **{family: (family, {}) for family in FAMILIES},
    "bfloat16-scaled-embedding": ("gemma3", {"dtype": "bfloat16", "hidden_size": 72}),
    "float16-experts": ("mixtral", {"dtype": "float16"}),
    "softcap": ("gemma2", {"head_dim": 16, "sliding_window": 9, "attn_logit_softcapping": 1.0}),
    "sinks": ("gpt_oss", {"head_dim": 16, "sliding_window": 9, "num_local_experts": 4}),
    "window-only-in-mask": ("phimoe", {"sliding_window": 9, "num_local_experts": 4}),
    "drops-keyword-arguments": ("nemotron", {}),
    "window-that-is-ignored": ("llama", {"sliding_window": 9}),
    **{
        family: (family, {"num_experts": 4, "num_experts_per_tok": 2, **sizes})
        for family, sizes in {
            "olmoe": {},
            "qwen2_moe": {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 24},
            "qwen3_moe": {"moe_intermediate_size": 24},
        }.items()
    },
}


def ragged_logits(scorer):
    """The logits of TOKENS: prefilled, then in rounds that are partly rejected, beside another."""
    rows = [scorer.score([Job(1, 0, [3] * 7, 0), Job(0, 0, TOKENS[:21], 21)])]
    for start in range(21, len(TOKENS), 3):
        proposed = Job(0, start, [*TOKENS[start : start + 3], 9, 9], 5)
        rows.append(scorer.score([proposed, Job(1, 7, [4], 1)])[:3])
    return np.concatenate(rows)


def assert_matches(scorer, folder):
    np.testing.assert_allclose(ragged_logits(scorer), reference_logits(folder, TOKENS), atol=2e-4)


@pytest.fixture(scope="module", params=FUSED)
def fused_folder(request, tmp_path_factory):
    family, config = FUSED[request.param]
    return tiny_model(tmp_path_factory.mktemp("model"), family, **config)


@pytest.fixture(scope="module", params=GENERAL)
def general_folder(request, tmp_path_factory):
    family, config = GENERAL[request.param]
    return tiny_model(tmp_path_factory.mktemp("model"), family, **config)


@pytest.mark.parametrize("path", FUSED_PATHS)
def test_fused_paths_match(path, fused_folder):
    assert_matches(load_path(path, fused_folder, dtype="float32"), fused_folder)


@pytest.mark.parametrize("path", GENERAL_PATHS)
def test_the_general_path_matches(path, general_folder):
    assert_matches(load_path(path, general_folder, dtype="float32"), general_folder)


@pytest.mark.parametrize("path", FUSED_PATHS + GENERAL_PATHS)
def test_a_long_prompt_matches(path, tmp_path):
    folder = tiny_model(tmp_path, "qwen2", context=700, **WINDOWED)
    prompt = TOKENS * 11
    logits = load_path(path, folder).score([Job(0, 0, prompt, 500)])
    np.testing.assert_allclose(logits, reference_logits(folder, prompt)[-500:], atol=5e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
@pytest.mark.parametrize("path", FUSED_PATHS + GENERAL_PATHS)
def test_a_narrower_dtype_stays_close(path, dtype, tmp_path):
    folder = tiny_model(tmp_path, "qwen3")
    expected = reference_logits(folder, TOKENS)
    error = (ragged_logits(load_path(path, folder, dtype=dtype)) - expected).std() / expected.std()
    assert error < 0.03
    if dtype != "int8" or path.startswith(("fused-cpu", "general:kernels")):
        assert error > 1e-4, "the dtype was not applied"


def test_shards_and_the_older_form_of_configuration(tmp_path):
    whole = tiny_model(tmp_path / "whole", "qwen2", **WINDOWED)
    folder = tmp_path / "sharded"
    model = transformers.AutoModelForCausalLM.from_pretrained(whole)
    model.save_pretrained(folder, max_shard_size="20KB")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (folder / "config.json").write_text(json.dumps(config))
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert_matches(load_path(FUSED_PATHS[0], folder), folder)


def greedy(scorer, prompt, count):
    tokens, done = list(prompt), 0
    while len(tokens) < len(prompt) + count:
        logits = scorer.score([Job(0, done, tokens[done:], 1)])
        done = len(tokens)
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_models_say_varied_things_that_depend_on_the_context(family, tmp_path):
    folder = tiny_model(tmp_path, family)
    output = greedy(load(folder, EngineOptions(device="cpu")), TOKENS[:5], 24)
    assert_greedy(folder, TOKENS[:5], output)
    assert len(set(output)) > 8
    other = reference_greedy(folder, [*TOKENS[5:9], TOKENS[4]], 24)
    with pytest.raises(AssertionError, match="below"):
        assert_greedy(folder, TOKENS[:5], other)


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A lighthouse keeper's day began before dawn. She trimmed the wick, wound the clockwork that "
    "turned the lens, and wrote the weather in the log. When fog came in from the sea, she rang "
    "the bell every half minute until it lifted, however long that took. The supply boat came"
)


def encoded(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)


@pytest.mark.models
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", [SMOL, pytest.param("openai-community/gpt2", marks=pytest.mark.full)]
)
def test_real_models_decode_as_transformers_does(name, device):
    folder = locate(name)
    scorer, prompt = (
        load(folder, EngineOptions(device, "float32", device_logits=False)),
        encoded(folder),
    )
    assert_greedy(folder, prompt, greedy(scorer, prompt, 24))


@pytest.mark.models
def test_an_int8_drafter_proposes_nearly_what_the_original_would():
    folder = locate(SMOL)
    prompt = encoded(folder)

    def distributions(dtype):
        scorer = load(folder, EngineOptions(device="cpu", dtype=dtype))
        weights = np.exp(scorer.score([Job(0, 0, prompt, len(prompt))]).astype(np.float64))
        return weights / weights.sum(axis=1, keepdims=True)

    overlap = np.minimum(distributions("int8"), distributions("auto")).sum(axis=1).mean()
    assert 0.96 < overlap < 0.9999
