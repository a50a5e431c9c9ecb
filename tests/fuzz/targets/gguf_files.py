"""A GGUF file, from its header to its configuration, tensors and tokenizer.

If the first byte is odd, zeros follow the input, so that a header alone can be a whole model.
"""

import contextlib
import io
import math
import os
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

from sdcp.engine.llama.config import parse
from sdcp.errors import ModelError, SdcpError
from sdcp.models import Checkpoint, Tokenizer
from sdcp.models.gguf import header, reader  # noqa: F401 (imported later, it would lack coverage)
from tests.support.tiny_gguf import sentencepiece, tiny_gguf

TEXT = "ab a<s>b  <x>é1\n"
SPM = sentencepiece({"▁": -3, "a": -3, "b": -3, "ab": -1, "▁a": -2}, ["<x>"], byte_count=2)
BPE = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.tokens": ["a", "b", "Ġ", "ab", "<s>", "<x>", "[PAD6]"],
    "tokenizer.ggml.token_type": [1, 1, 1, 1, 3, 4, 5],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 4,
    "tokenizer.chat_template": "{{ bos_token }}",
}
YARN = {"qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.factor": 4.0}
MODELS = [
    {"family": "llama", "tokenizer": SPM, "kind": "Q4_0"},
    {"family": "qwen2", "tokenizer": BPE, "kind": "F16", "metadata": {"split.count": 1}},
    {"family": "qwen3", "tokenizer": BPE, "metadata": YARN | {"general.file_type": 7}},
]


def seeds():
    with tempfile.TemporaryDirectory() as folder:
        for model in MODELS:
            data = tiny_gguf(Path(folder, "a.gguf"), layers=1, width=32, **model).read_bytes()
            yield b"\1" + data[: header.parse(io.BytesIO(data).read).size]


@contextlib.contextmanager
def target(folder):
    def check(data):
        path = folder / "model.gguf"
        path.write_bytes(data[1:])
        if data[0] & 1:
            os.truncate(path, 1 << 17)
        began = time.process_time()
        try:
            checkpoint = Checkpoint(path)
            checkpoint.check(weights=True)
            checkpoint.check_builtin(weights=True)
            parts = checkpoint.tokenizer_parts()
        except ModelError as error:
            assert "\n" not in str(error) and len(str(error)) < 1000
            return False
        finally:
            assert time.process_time() - began < 5
        check_model(checkpoint, Tokenizer(parts))
        return True

    yield check


def check_model(checkpoint, tokenizer):
    config, end = parse(checkpoint.config), 0
    assert np.isfinite(config.frequencies).all() and math.isfinite(config.rope_gain)
    for tensor in sorted(checkpoint.tensors.values()):
        assert tensor.offset >= end
        kind = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}.get(tensor.dtype)
        kind = gguf.GGMLQuantizationType[kind or tensor.dtype]
        end = tensor.offset + math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
    assert end <= checkpoint.folder.stat().st_size
    tokens = [*tokenizer.stop_tokens, tokenizer.size - 1]
    with contextlib.suppress(SdcpError):
        tokens += tokenizer.encode("ab")
        tokens += tokenizer.encode(TEXT)
    assert all(0 <= token < config.vocab for token in tokens)
    tokenizer.decode(range(config.vocab))
    assert len(tokenizer.digest) == 32
