"""Whole rows of logits from llama.cpp's library, which its server does not give."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.measure import cores
from sdcp.errors import SdcpError

CONTEXT = 512  # the library's default


class _Defaults(ctypes.Structure):
    """Room for a struct of parameters. It is handed back unread, so its layout may be any."""

    _fields_ = (("opaque", ctypes.c_uint64 * 128),)


class _Batch(ctypes.Structure):
    """`llama_batch`."""

    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", POINTER(c_int32)),
        ("n_seq_id", c_void_p),
        ("seq_id", c_void_p),
        ("logits", POINTER(c_int8)),
    )


_Log = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_SILENCE = _Log(lambda level, text, data: None)
# The result, then the arguments.
_SIGNATURES = {
    "llama_log_set": (None, _Log, c_void_p),
    "llama_backend_init": (None,),
    "llama_model_default_params": (_Defaults,),
    "llama_context_default_params": (_Defaults,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _Defaults),
    "llama_init_from_model": (c_void_p, c_void_p, _Defaults),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits": (POINTER(c_float), c_void_p),
}


class LlamaModel:
    """One sequence of a GGUF model, with llama.cpp's default settings."""

    def __init__(self, program: Path, file: Path) -> None:
        """Loads `file` with the libllama that was built with the llama-server `program`."""
        self._llama = llama = _library(program)
        llama.llama_log_set(_SILENCE, None)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
        defaults = llama.llama_context_default_params()
        self._context = model and llama.llama_init_from_model(model, defaults)
        if not self._context:
            raise SdcpError(f"llama.cpp cannot load {file}")
        llama.llama_set_n_threads(self._context, cores(), cores())
        self._vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def score(self, start: int, tokens: Sequence[int], rows: int) -> NDArray[np.float32]:
        """Keeps `start` positions, adds `tokens`, and returns the logits after the last `rows`."""
        llama, count = self._llama, len(tokens)
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), 0, start, -1)
        batch = _Batch(
            n_tokens=count,
            token=(c_int32 * count)(*tokens),
            pos=(c_int32 * count)(*range(start, start + count)),
            logits=(c_int8 * count)(*(index >= count - rows for index in range(count))),
        )
        if llama.llama_decode(self._context, batch) != 0:
            raise SdcpError(f"llama.cpp cannot decode {start + count} tokens")
        values = llama.llama_get_logits(self._context)
        return np.ctypeslib.as_array(values, (rows, self._vocab)).copy()


def _library(program: Path) -> ctypes.CDLL:
    paths = [folder / "libllama.so" for folder in (program.parent, program.parents[1] / "lib")]
    if (path := next(filter(Path.exists, paths), None)) is None:
        raise SdcpError(f"there is no libllama.so beside {program}")
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
