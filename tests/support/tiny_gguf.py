"""Seeded random GGUF models, written with the gguf package. Needs no torch.

They have the vocabulary of `tiny_tokenizer`, so they can draft for `tiny_model`, and it for them.
"""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from sdcp.models import Checkpoint
from tests.support.tiny_tokenizer import (
    CHAT_TEMPLATE,
    EOS,
    SPECIAL_TOKENS,
    byte_symbols,
    save_tokenizer,
)

_TYPES = gguf.TokenType


def byte_level(pieces=(), pre="gpt-2", kind=_TYPES.NORMAL):
    """The metadata of the tiny tokenizer, with more tokens after its own."""
    types = [_TYPES.NORMAL] * 256 + [_TYPES.CONTROL] * len(SPECIAL_TOKENS) + [kind] * len(pieces)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [*byte_symbols(), *SPECIAL_TOKENS, *pieces],
        "tokenizer.ggml.token_type": [int(each) for each in types],
        "tokenizer.ggml.merges": [],
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def sentencepiece(scores, user_defined=(), byte_count=256):
    """The metadata of a vocabulary like Llama 2's, given the score of each ordinary token."""
    kinds = {"<unk>": _TYPES.UNKNOWN, "<s>": _TYPES.CONTROL, "</s>": _TYPES.CONTROL}
    kinds |= {f"<0x{byte:02X}>": _TYPES.BYTE for byte in range(byte_count)}
    kinds |= dict.fromkeys(scores, _TYPES.NORMAL) | dict.fromkeys(user_defined, _TYPES.USER_DEFINED)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(kinds),
        "tokenizer.ggml.token_type": [int(each) for each in kinds.values()],
        "tokenizer.ggml.scores": [float(scores.get(piece, 0)) for piece in kinds],
    }


def tiny_gguf(
    path,
    family="llama",
    seed=0,
    kind="Q8_0",
    tokenizer=None,
    metadata=(),
    tensors=(),
    layers=2,
    width=64,
    tensors_per_part=0,
):
    """Writes a model, and returns the path of its first part.

    `metadata` and `tensors` add or replace entries, and None removes one. A tensor is an array, or
    an array and the name of its type. Matrices are of type `kind`.
    """
    tokenizer = tokenizer or byte_level()
    head_size = width // 2 if family == "qwen3" else width // 4
    sizes = {
        "context_length": 256,
        "embedding_length": width,
        "feed_forward_length": 96,
        "block_count": layers,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 2.0**-16,
    }
    if family == "qwen3":
        sizes |= {"attention.key_length": head_size, "attention.value_length": head_size}
    values = {f"{family}.{key}": size for key, size in sizes.items()} | tokenizer | dict(metadata)
    vocab = len(tokenizer["tokenizer.ggml.tokens"])
    arrays = _weights(family, seed, vocab, layers, width, head_size) | dict(tensors)

    writer = gguf.GGUFWriter(path, family, split_max_tensors=tensors_per_part)
    for key, value in values.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in arrays.items():
        if array is not None:
            writer.add_tensor(name, **_encoded(array, kind))
    _allow_empty_arrays(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def _weights(family, seed, vocab, layers, width, head_size):
    """Weights under which the output depends on all of the prompt, as in `tiny_models`."""
    noise = np.random.default_rng(seed).standard_normal
    weights = {"token_embd.weight": noise((vocab, width)) * 0.5}
    weights["output_norm.weight"] = np.sign(noise(width)) * 6 / width**0.5
    if family != "qwen2":
        weights["output.weight"] = noise((vocab, width)) * 0.5
    queries, keys = 4 * head_size, 2 * head_size
    shapes = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (96, width),
        "ffn_up": (96, width),
        "ffn_down": (width, 96),
    }
    if family == "qwen3":
        shapes |= {"attn_q_norm": (head_size,), "attn_k_norm": (head_size,)}
    for layer in range(layers):
        for name, shape in shapes.items():
            gain = (0.5 if name == "attn_output" else 1.2) / shape[-1] ** 0.5
            values = noise(shape) * gain if len(shape) == 2 else 1 + noise(shape) * 0.2
            weights[f"blk.{layer}.{name}.weight"] = values
            if family == "qwen2" and name in ("attn_q", "attn_k", "attn_v"):
                weights[f"blk.{layer}.{name}.bias"] = noise(shape[0]) * 0.1
    return weights


def _encoded(array, kind):
    """The writer's arguments for a tensor. A type that gguf cannot quantise to is all zeros."""
    array, kind = array if isinstance(array, tuple) else (array, kind if array.ndim > 1 else "F32")
    kind = gguf.GGMLQuantizationType[kind]
    try:
        data = gguf.quantize(array.astype(np.float32), kind)
    except NotImplementedError:
        data = np.zeros(gguf.quant_shape_to_byte_shape(array.shape, kind), np.uint8)
    return {"tensor": data, "raw_dtype": kind}


def _allow_empty_arrays(writer):
    """The writer refuses an empty array, since it has no type. Here it is one of strings."""
    pack, types = writer._pack_val, gguf.GGUFValueType
    empty = np.array([types.ARRAY, types.STRING, 0, 0], "<u4").tobytes()
    writer._pack_val = lambda value, *more, **named: (
        empty if value == [] else pack(value, *more, **named)
    )


def as_folder(path, folder):
    """Saves a file of floats as a folder of safetensors, with the tiny tokenizer."""
    checkpoint = Checkpoint(path)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    weights = {name: tensor.floats() for name, tensor in checkpoint.tensors.items()}
    save_file(weights, folder / "model.safetensors")
    save_tokenizer(folder)
    return folder
