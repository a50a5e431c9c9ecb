import hashlib
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

from sdcp.engine.llama.config import parse
from sdcp.models import Checkpoint, ModelError, describe, locate
from tests.support.tiny_gguf import tiny_gguf


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def parsed(path, *family, **changes):
    return parse(Checkpoint(locate(tiny_gguf(path, *family, **changes))).config)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", (16, False, False, False)),
        ("qwen2", (16, True, True, False)),
        ("qwen3", (32, False, False, True)),
    ],
)
def test_each_architecture_gets_its_options_and_no_window(path, family, options):
    config = parsed(path, family, metadata={f"{family}.attention.sliding_window": 8})
    assert (config.head_size, config.tied, config.qkv_bias, config.head_norms) == options
    assert (config.vocab, config.context, config.width, config.mlp_width) == (259, 256, 64, 96)
    assert (config.heads, config.kv_heads, config.epsilon) == (4, 2, 2**-16)
    assert config.windows == (None, None)


PLAIN = 10_000.0 ** -(np.arange(8) / 8)
FACTORS = np.arange(1.0, 9.0)


@pytest.mark.parametrize(
    ("rope", "tensors", "frequencies"),
    [
        ({}, {}, PLAIN),
        ({"freq_base": 100.0}, {}, PLAIN**0.5),
        ({"scaling.type": "linear", "scaling.factor": 4.0}, {}, PLAIN / 4),
        ({"scale_linear": 4.0}, {}, PLAIN / 4),
        ({"scaling.type": "none", "scaling.factor": 4.0}, {}, PLAIN),
        ({}, {"rope_freqs.weight": FACTORS}, PLAIN / FACTORS),
    ],
)
def test_rope_is_scaled_as_the_file_says(path, rope, tensors, frequencies):
    metadata = {f"llama.rope.{key}": value for key, value in rope.items()}
    config = parsed(path, metadata=metadata, tensors=tensors)
    np.testing.assert_allclose(config.frequencies, frequencies, rtol=1e-6)
    assert config.rope_gain == 1


def test_yarn_is_that_of_the_folder_that_was_converted(path):
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 64, "yarn_beta_fast": 2.0}
    ours = parsed(path, metadata={f"llama.rope.scaling.{key}": keys[key] for key in keys})
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "beta_fast": 2}
    theirs = parse(Checkpoint(path).config | {"rope_scaling": yarn})
    np.testing.assert_equal(ours.frequencies, theirs.frequencies)
    assert ours.rope_gain == theirs.rope_gain > 1


@pytest.mark.parametrize(("kind", "dtype"), [("Q4_0", "Q4_0"), ("BF16", "bfloat16")])
def test_tensors_lie_where_the_gguf_package_finds_them(path, kind, dtype):
    tiny_gguf(path, "qwen3", kind=kind, metadata={"tokenizer.ggml.merges": None})
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    ours = Checkpoint(path).tensors
    assert {
        names.get_name(name, [".weight"]): (tensor.offset, tensor.shape[::-1])
        for name, tensor in ours.items()
    } == {t.name: (t.data_offset, tuple(t.shape)) for t in gguf.GGUFReader(path).tensors}
    assert (ours["lm_head.weight"].dtype, ours["model.norm.weight"].dtype) == (dtype, "float32")
    assert not any(tensor.paired_head for tensor in ours.values())


def test_llamas_paired_rows_are_put_back_in_order(path):
    sizes = {"attn_q": 64, "attn_k": 32, "attn_v": 32, "attn_output": 64}
    tensors = {f"blk.0.{name}.bias": np.arange(size) for name, size in sizes.items()}
    tensors["blk.0.attn_k.weight"] = np.arange(32)[:, None] + np.zeros(64)
    assert parsed(path, kind="F16", layers=1, tensors=tensors).output_bias
    found = {name.split("self_attn.")[-1]: each for name, each in Checkpoint(path).tensors.items()}
    paired = {name: each.paired_head for name, each in found.items() if each.paired_head}
    assert paired == {f"{part}_proj.{end}": 16 for part in "qk" for end in ("weight", "bias")}
    order = [*range(0, 16, 2), *range(1, 16, 2), *range(16, 32, 2), *range(17, 32, 2)]
    assert found["k_proj.bias"].floats().tolist() == order
    assert found["k_proj.weight"].floats()[:, 5].tolist() == order
    assert found["v_proj.bias"].floats().tolist() == [*range(32)]


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.type", "adapter", "is no model: its general.type is 'adapter'"),
        ("general.architecture", "gemma3", "has the architecture 'gemma3'"),
        ("llama.expert_count", 8, "llama.expert_count = 8, which sdcp does not implement"),
        ("llama.rope.dimension_count", 8, "llama.rope.dimension_count = 8, which"),
        ("llama.attention.value_length", 8, "llama.attention.value_length = 8, which"),
        ("llama.attention.causal", False, "llama.attention.causal = False, which"),
        ("llama.logit_scale", 0.5, "llama.logit_scale = 0.5, which"),
        ("prism.hadamard.version", 1, "prism.hadamard.version = 1, which"),
        ("llama.rope.scaling.type", "longrope", "type = 'longrope', not none"),
        ("llama.rope.scaling.factor", 1e-40, "factor = .*, not between 1e-15 and"),
        ("llama.rope.freq_base", float("nan"), "freq_base = nan"),
        ("llama.attention.head_count", [4, 2], "head_count = an array of 2, which is no int"),
        ("llama.attention.head_count_kv", 3, "impossible heads"),
        ("llama.attention.layer_norm_rms_epsilon", None, "has no llama.attention.layer_norm_rms"),
        ("llama.block_count", 1 << 30, "block_count = 1073741824, which is not from 1 to 1024"),
        ("tokenizer.ggml.model", "bert", "has the tokenizer 'bert'"),
        ("tokenizer.ggml.pre", "default", "has the pre-tokenizer 'default'"),
        ("tokenizer.ggml.pre", None, "has no tokenizer.ggml.pre"),
        ("tokenizer.ggml.suppress_tokens", [1], "suppress_tokens = an array of 1, which"),
    ],
)
def test_metadata_that_is_not_implemented_is_refused_without_the_weights(path, key, value, cause):
    tiny_gguf(path, layers=1, metadata={key: value})
    with pytest.raises(ModelError, match=f"^{path} .*{cause}"):
        Checkpoint(locate(path, weights=False)).check_builtin(weights=False)


@pytest.mark.parametrize(
    ("family", "name", "array", "cause"),
    [
        ("llama", "output.weight", (np.ones((2, 256)), "Q3_K"), "output.weight of type Q3_K"),
        ("llama", "output_norm.weight", (np.ones(64), "Q8_0"), "a vector must be of a float"),
        ("llama", "blk.0.ffn_up.weight", None, "lacks the tensor blk.0.ffn_up.weight"),
        ("llama", "blk.0.ffn_up.weight", np.ones((64, 96)), r"shape \(64, 96\); .* \(96, 64\)"),
        ("llama", "blk.0.attn_q.bias", np.ones(64), "lacks the tensor blk.0.attn_k.bias"),
        ("llama", "blk.0.attn_q_norm.weight", np.ones(16), "tensor blk.0.attn_q_norm.weight, wh"),
        ("llama", "blk.1.ffn_norm.weight", np.ones(64), "tensor blk.1.ffn_norm.weight, which"),
        ("llama", "rope_freqs.weight", np.zeros(8), "rope_freqs.weight has a factor that is out"),
        ("qwen2", "rope_freqs.weight", np.ones(8), "tensor rope_freqs.weight, which"),
        ("qwen2", "output.bias", np.ones(259), "tensor output.bias, which"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(path, family, name, array, cause):
    tiny_gguf(path, family, layers=1, tensors={name: array})
    with pytest.raises(ModelError, match=cause):
        Checkpoint(locate(path, weights=True)).check_builtin(weights=True)


def test_a_cut_file_is_refused_but_its_header_is_enough_for_a_router(path):
    tiny_gguf(path)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ModelError, match=r"cut short: it has \d+ bytes, and blk\.1\.ffn_down"):
        locate(path)
    checkpoint = Checkpoint(locate(path, weights=False))
    assert (checkpoint.vocab, checkpoint.context) == (259, 256)


@pytest.mark.parametrize(
    ("at", "byte", "cause"),
    [
        (4, 65, r"token_embd.weight, \(259, 65\), has no whole rows of Q8_0"),
        (19, 64, "cut short"),
        (20, 200, "token_embd.weight of type number 200"),
        (24, 32, "token_embd.weight is at offset 32, not 0"),
    ],
)
def test_a_damaged_entry_of_a_tensor_is_refused(path, at, byte, cause):
    data = bytearray(tiny_gguf(path).read_bytes())
    data[data.index(b"token_embd.weight") + len("token_embd.weight") + at] = byte
    path.write_bytes(data)
    with pytest.raises(ModelError, match=cause):
        Checkpoint(locate(path, weights=True)).check_builtin(weights=True)


def test_what_only_llama_cpp_runs_can_still_be_named_and_routed(path):
    tiny_gguf(path, "gemma3", tensors={"output.weight": (np.ones((1, 256)), "Q2_K")})
    assert len(describe(path).weights) == 32
    assert Checkpoint(path).vocab == 259 and Checkpoint(path).context > 0


def test_a_file_is_known_by_its_content_and_named_by_its_hash(path, tmp_path):
    blob = tiny_gguf(path).rename(tmp_path / "sha256-blob")
    assert Checkpoint(blob).is_gguf and not Checkpoint(tmp_path).is_gguf
    assert describe(blob).weights == hashlib.sha256(blob.read_bytes()).digest()


def test_the_hash_of_the_configuration_covers_what_the_tensors_add(path):
    hashes = [
        Checkpoint(tiny_gguf(path, seed=seed, tensors=tensors)).config_sha256
        for seed, tensors in [(0, {}), (1, {}), (0, {"rope_freqs.weight": FACTORS})]
    ]
    assert hashes[0] == hashes[1] != hashes[2]


def test_what_is_no_gguf_file_is_named_as_such(path, tmp_path):
    with pytest.raises(ModelError, match=r"cannot read owner/absent\.gguf: No such file"):
        locate("owner/absent.gguf")
    with pytest.raises(ModelError, match=f"name a GGUF file itself, as {path}"):
        locate(tiny_gguf(path).parent)
    os.mkfifo(pipe := tmp_path / "pipe.gguf")
    with pytest.raises(ModelError, match="not a regular file"):
        locate(pipe)


@pytest.fixture
def parts(path):
    tiny_gguf(path, kind="F32", tensors_per_part=8)
    return sorted(path.parent.glob("model-*-of-00003.gguf"))


def test_any_part_names_a_whole_split_file(parts, path):
    whole = Checkpoint(tiny_gguf(path, kind="F32"))
    assert len({describe(part).weights for part in parts}) == 1
    split = Checkpoint(parts[1])
    assert (split.weight_files, split.config) == (parts, whole.config)
    assert {tensor.file for tensor in split.tensors.values()} == set(parts)
    for name, tensor in whole.tensors.items():
        np.testing.assert_equal(split.tensors[name].floats(), tensor.floats())
    before = split.digest()
    parts[2].write_bytes(parts[2].read_bytes()[:-4] + bytes(4))
    assert Checkpoint(parts[0]).digest() != before


def test_a_split_file_needs_each_part_under_its_own_name(parts, tmp_path):
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(ModelError, match=f"{parts[2]} is not part 3 of 3"):
        locate(parts[0])
    parts[1].unlink()
    with pytest.raises(ModelError, match=f"cannot read {parts[1]}: No such file"):
        locate(parts[0])
    assert Checkpoint(locate(parts[0], weights=False)).vocab == 259
    with pytest.raises(ModelError, match="is part 1 of 3, so it must be named NAME-00001-of-00003"):
        locate(parts[0].rename(tmp_path / "renamed.gguf"))


def test_neither_torch_nor_transformers_is_imported(path):
    code = "import sys, sdcp.models as m; m.describe(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tiny_gguf(path)], text=True)
    assert {"gguf", "torch", "transformers"} & set(modules.split()) == {"gguf"}
