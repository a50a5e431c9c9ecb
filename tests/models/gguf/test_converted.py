"""Files that llama.cpp's converter and quantiser wrote, against the folders that they came from."""

import json
import shutil

import gguf
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from sdcp.engine.base import EngineOptions, Job, UnsupportedModel
from sdcp.engine.load import load
from sdcp.models import Checkpoint, Tokenizer, locate
from tests.support import llama_cpp
from tests.support.tiny_models import reference_logits, tiny_model
from tests.support.tiny_tokenizer import save_llama_2_tokenizer

pytestmark = pytest.mark.full

# K-quants need rows of a multiple of 256. On other rows the quantiser falls back to other types.
WIDE = {"hidden_size": 256, "intermediate_size": 512}
NARROW = {"hidden_size": 128, "intermediate_size": 288}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
MODELS = {
    "llama": ("llama", NARROW | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", WIDE | {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "linear": ("llama", WIDE | {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "mistral": ("mistral", WIDE | {"sliding_window": None, "head_dim": 128}),
    "qwen2": ("qwen2", WIDE | {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "qwen3": ("qwen3", WIDE | {"head_dim": 128}),
}
QUANTISED = {
    "llama": ["Q4_K_M", "Q5_K_M", "IQ4_XS", "Q4_1"],
    "llama3": ["Q4_K_M", "Q5_K_M", "Q4_0", "Q8_0", "IQ4_XS", "Q6_K"],
    "mistral": ["Q4_K_M", "Q5_K_M", "Q4_0", "Q8_0", "IQ4_XS", "F16"],
    "qwen2": ["Q4_K_M", "Q5_K_M", "Q4_0", "Q8_0"],
    "qwen3": ["Q4_K_M", "Q8_0", "IQ4_XS", "BF16"],
}
TOKENS = np.random.default_rng(0).integers(256, size=60).tolist()


def add_tokens(folder):
    """Adds a merge, which GGUF needs, and tokens of both kinds. The last rows stay without any."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.model = tokenizers.models.BPE(backend.get_vocab() | {"al": 259}, [("a", "l")])
    backend.add_tokens(["<tool_call>", "<two words>"])
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Holds each of MODELS as NAME/ and NAME.gguf, and also mixtral and smollm."""
    base = tmp_path_factory.mktemp("converted")
    for name, (family, config) in [*MODELS.items(), ("mixtral", ("mixtral", {}))]:
        if family.startswith("qwen"):
            add_tokens(tiny_model(base / name, family, vocab=288, **config))
        else:
            save_llama_2_tokenizer(tiny_model(base / name, family, vocab=266, **config))
    (base / "smollm").symlink_to(locate("HuggingFaceTB/SmolLM2-135M-Instruct"))
    llama_cpp.convert(list(base.iterdir()))
    yield base
    shutil.rmtree(base)


def logits(path):
    scorer = load(path, EngineOptions(device="cpu", threads=1, kv_tokens=256))
    return np.asarray(scorer.score([Job(0, 0, TOKENS, len(TOKENS))]))


def dequantised(path, original, folder):
    """A copy of the `original` folder, with the weights that the gguf package finds in `path`."""
    shutil.copytree(original, folder)
    reader, config = gguf.GGUFReader(path), json.loads((folder / "config.json").read_text())
    stored = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    weights = load_file(folder / "model.safetensors")
    for name, before in weights.items():
        after = stored[names.get_name(name, [".weight", ".bias"])]
        if "qwen" not in config["model_type"] and ("q_proj" in name or "k_proj" in name):
            after = after.reshape(-1, config["head_dim"] // 2, 2, *after.shape[1:]).swapaxes(1, 2)
        weights[name] = np.ascontiguousarray(after).reshape(before.shape)
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_a_float_file_has_its_folders_tensors_tokenizer_and_logits(converted, name):
    folder, file = converted / name, converted / f"{name}.gguf"
    ours, theirs = (
        {n: t.floats() for n, t in Checkpoint(p).tensors.items()} for p in (file, folder)
    )
    np.testing.assert_equal(ours, theirs)
    assert Tokenizer.load(file).digest == Tokenizer.load(folder).digest
    np.testing.assert_allclose(logits(file), reference_logits(folder, TOKENS), atol=1e-3)


@pytest.mark.parametrize(("name", "kind"), [(n, k) for n in QUANTISED for k in QUANTISED[n]])
def test_a_quantised_file_has_the_logits_of_its_weights_in_float32(converted, tmp_path, name, kind):
    file = llama_cpp.quantise(converted / f"{name}.gguf", kind)
    exact = reference_logits(dequantised(file, converted / name, tmp_path / "exact"), TOKENS)
    # Activations in 8 bits move these logits by 2%. Weights in 4 bits move them by 20%.
    assert np.std(logits(file) - exact) < (1e-4 if "F16" in kind else 0.03) * np.std(exact)


@pytest.mark.parametrize("name", ["qwen3", "smollm"])
def test_chats_are_tokenised_as_from_the_folder(converted, name):
    file, folder = (Tokenizer.load(converted / each) for each in (f"{name}.gguf", name))
    chat = [{"role": "user", "content": "Call<tool_call> 123 é<two words>\n\n<|endoftext|>"}]
    assert (tokens := file.encode_chat(chat)) == folder.encode_chat(chat)
    assert (file.decode(tokens), file.digest) == (folder.decode(tokens), folder.digest)
    assert set(file.stop_tokens) >= set(folder.stop_tokens)


@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]], ids=["plain", "header-first"])
def test_a_file_that_llama_cpp_split_has_the_same_logits(converted, tmp_path, flags):
    whole = llama_cpp.quantise(converted / "llama3.gguf", "Q4_K_M")
    parts = llama_cpp.split(whole, tmp_path / "split", "--split-max-tensors", 8, *flags)
    assert len(parts) >= 3
    np.testing.assert_equal(logits(locate(parts[-1])), logits(whole))


def test_the_built_in_engine_refuses_experts_and_three_bit_weights(converted):
    with pytest.raises(UnsupportedModel, match=r"llama\.expert_count = 4"):
        load(converted / "mixtral.gguf", EngineOptions())
    with pytest.raises(UnsupportedModel, match="weight of type Q3_K"):
        load(llama_cpp.quantise(converted / "llama3.gguf", "Q3_K_M"), EngineOptions())
