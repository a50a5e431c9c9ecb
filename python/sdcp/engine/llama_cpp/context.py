"""A llama.cpp context: its passes, and the state of its sequences, which it calls by *slot*."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdcp import llama_library
from sdcp.engine.base import Job, UnsupportedModel
from sdcp.engine.batches import batches

State = NDArray[np.uint8]


class Model:
    """Loaded weights, and the LoRA adapters that may be added to them."""

    def __init__(self, file: bytes, params: Any) -> None:
        c = llama_library.bindings()
        self.handle = c.llama_model_load_from_file(file, params)
        if not self.handle:
            raise UnsupportedModel(llama_library.take_errors())
        weakref.finalize(self, c.llama_model_free, self.handle).atexit = False
        if c.llama_model_has_encoder(self.handle) or c.llama_model_is_diffusion(self.handle):
            raise UnsupportedModel("it is no causal language model")
        self.vocab: int = c.llama_vocab_n_tokens(c.llama_model_get_vocab(self.handle))
        self.context: int = c.llama_model_n_ctx_train(self.handle)
        self.window: int = c.llama_model_n_swa(self.handle)
        kinds = (c.llama_model_is_recurrent, c.llama_model_is_hybrid)
        self.is_recurrent = any(is_so(self.handle) for is_so in kinds)
        self.adapters: dict[bytes, Any] = {}

    def add_adapter(self, digest: bytes, file: bytes) -> None:
        c = llama_library.bindings()
        if not (adapter := c.llama_adapter_lora_init(self.handle, file)):
            raise UnsupportedModel(llama_library.take_errors())
        self.adapters[digest] = (c.llama_adapter_lora_p_ctypes * 1)(adapter)


class Context:
    """The C functions of one context, with failures raised. A job's `sequence` is its slot."""

    def __init__(self, model: Model, params: Any) -> None:
        self._c = c = llama_library.bindings()
        self.model = model
        self._handle = handle = c.llama_init_from_model(model.handle, params)
        if not handle:
            raise UnsupportedModel(llama_library.take_errors())
        self._memory, self._batch = c.llama_get_memory(handle), c.llama_batch_ext_init(handle)
        self.close = weakref.finalize(self, _free, c, self._batch, handle, model)
        self.close.atexit = False
        if not self._memory:
            raise UnsupportedModel("it is no causal language model")
        self.cells: int = c.llama_n_ctx(handle)
        # Recurrent states that it keeps of a pass. Some architectures silently get none.
        self.snapshots: int = c.llama_n_rs_seq(handle)
        self._batch_tokens: int = c.llama_n_batch(handle)
        self._adapter: bytes | None = None

    def forward(self, jobs: Sequence[Job], adapter: bytes | None) -> NDArray[np.float32]:
        """Appends each job's tokens to its slot, and returns the rows that are wanted."""
        c, batch, vocab = self._c, self._batch, self.model.vocab
        self._use(adapter)
        logits = np.empty((sum(job.rows for job in jobs), vocab), np.float32)
        position, filled = (ctypes.c_int32 * 4)(), 0
        for part in batches(jobs, self._batch_tokens, len(jobs)):
            c.llama_batch_ext_clear(batch)
            rows = 0
            for slot, start, tokens, wanted in part:
                for position[0], token in enumerate(tokens, start):
                    if (index := c.llama_batch_ext_add_token(batch, slot, token)) < 0:
                        raise ValueError(f"llama.cpp refuses the token {token}")
                    c.llama_batch_ext_set_pos(batch, index, position)
                for row in range(index + 1 - wanted, index + 1):
                    c.llama_batch_ext_set_output_logits(batch, row, True)
                rows += wanted
            if code := c.llama_process(self._handle, c.LLAMA_PROCESS_TYPE_DECODE, batch):
                raise RuntimeError(f"llama.cpp failed with {code}: {llama_library.take_errors()}")
            if rows:
                source = c.llama_get_logits(self._handle)
                ctypes.memmove(logits[filled:].ctypes.data, source, 4 * rows * vocab)
                filled += rows
        c.llama_synchronize(self._handle)
        return logits

    def cut(self, slot: int, start: int) -> bool:
        """Removes a slot's positions from `start` on. False if recurrent state forbids that."""
        return bool(self._c.llama_memory_seq_rm(self._memory, slot, start, -1))

    def first_position(self, slot: int) -> int:
        """The oldest position that a slot has in every layer."""
        return int(self._c.llama_memory_seq_pos_min(self._memory, slot))

    def share(self, source: int, target: int, start: int, end: int) -> None:
        """Gives a slot another's cells for these positions. Nothing is copied."""
        self._c.llama_memory_seq_cp(self._memory, source, target, start, end)

    def save(self, slot: int, partial: bool = False) -> State:
        """A slot's state. `partial` leaves out the layers that can be rolled back in place."""
        c, flags = self._c, self._flags(partial)
        state = np.empty(c.llama_state_seq_get_size_ext(self._handle, slot, flags), np.uint8)
        if not c.llama_state_seq_get_data_ext(self._handle, *_buffer(state), slot, flags):
            raise RuntimeError(f"llama.cpp cannot export KV: {llama_library.take_errors()}")
        return state

    def restore(self, slot: int, state: State, partial: bool = False) -> None:
        c, flags = self._c, self._flags(partial)
        if not c.llama_state_seq_set_data_ext(self._handle, *_buffer(state), slot, flags):
            raise RuntimeError(f"llama.cpp cannot import KV: {llama_library.take_errors()}")

    def _flags(self, partial: bool) -> int:
        return int(self._c.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) if partial else 0

    def _use(self, adapter: bytes | None) -> None:
        if adapter != self._adapter:
            handles = None if adapter is None else self.model.adapters[adapter]
            scales = (ctypes.c_float * 1)(1.0)
            if self._c.llama_set_adapters_lora(self._handle, handles, len(handles or ()), scales):
                raise RuntimeError(f"llama.cpp refuses an adapter: {llama_library.take_errors()}")
            self._adapter = adapter


def _buffer(state: State) -> tuple[Any, int]:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)), len(state)


def _free(c: Any, batch: Any, handle: Any, _model: Model) -> None:
    """Frees a context. It holds on to the model, which must outlive that."""
    c.llama_batch_ext_free(batch)
    c.llama_free(handle)
