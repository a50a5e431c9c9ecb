"""Writes a Llama checkpoint as the GGUF file that llama.cpp reads."""

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from bench.peers.llama_build import cache_folder
from sdcp.errors import SdcpError
from sdcp.models import Checkpoint, describe


def as_gguf(model: Path, kind: str) -> Path:
    """A GGUF model itself, or a folder's conversion to F16 or Q8_0, which is kept for next time."""
    if model.is_file():
        return model
    path = cache_folder() / f"{describe(model).weights.hex()[:16]}-{kind}-served.gguf"
    if not path.exists():
        write(model, kind, path.with_suffix(".part"), "gpt-2")  # prompts are ids, so any will do
        path.with_suffix(".part").rename(path)
    return path


def write(model: Path, type_name: str, path: Path, pre_tokenizer: str) -> None:
    """Writes the file. `pre_tokenizer` is llama.cpp's name for how its BPE splits text."""
    kind = gguf.GGMLQuantizationType[type_name]
    config = json.loads((model / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise SdcpError(f"the llama.cpp peer takes only plain Llama checkpoints, unlike {model}")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    _add_tokens(writer, model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in Checkpoint(model).weight_files:
        for name, weight in load_file(file).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = _pair_rotary_rows(weight, heads if "q_proj" in name else kv_heads)
            stored_as = names.get_name(name, try_suffixes=(".weight",))
            values = weight.float().numpy()
            if values.ndim == 1:
                writer.add_tensor(stored_as, values)
            else:
                writer.add_tensor(stored_as, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokens(writer: gguf.GGUFWriter, model: Path) -> None:
    table = json.loads((model / "tokenizer.json").read_text())
    ids = table["model"]["vocab"] | {each["content"]: each["id"] for each in table["added_tokens"]}
    special = {each["content"] for each in table["added_tokens"] if each["special"]}
    pieces = sorted(ids, key=ids.get)
    writer.add_token_list(pieces)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if p in special else gguf.TokenType.NORMAL for p in pieces]
    )
    gguf.SpecialVocab(model, load_merges=True).add_to_gguf(writer, quiet=True)


def _pair_rotary_rows(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """llama.cpp rotates neighbouring rows of a head; transformers rotates its two halves."""
    return weight.view(heads, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
