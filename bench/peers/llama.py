"""llama.cpp through its C API: an F16 target, alone and with a Q8_0 draft model."""

import os
import time
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from bench.peers.gguf_files import converted
from bench.peers.tuning import fastest
from bench.workload import Generate, Run
from sdcp.errors import SdcpError
from sdcp.runner.scheduler import common_prefix

_CONTEXT = 4096
_TRIAL_TOKENS = 32
# M, and the probability below which a draft stops early (llama.cpp's --draft-p-min).
_SETTINGS = ((2, 0.0), (3, 0.0), (4, 0.0), (4, 0.4), (8, 0.6))


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _silence(_level: int, _text: bytes, _data: object) -> None:
    pass


class Model:
    def __init__(self, folder: Path, kind: str, flash_attention: bool = True) -> None:
        llama_cpp.llama_log_set(_silence, None)
        llama_cpp.llama_backend_init()
        path = converted(folder, kind)
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        if not model:
            raise SdcpError(f"llama.cpp cannot load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = _CONTEXT
        options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(_CONTEXT, 0, 1)
        self.held: list[int] = []

    def logits(self, tokens: list[int], rows: int) -> NDArray[np.float32]:
        """After each of the last `rows` tokens. KV is reused as far as the tokens are the same."""
        start = min(common_prefix(self.held, tokens), len(tokens) - rows)
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, start, -1)
        batch = self._batch
        batch.n_tokens = len(tokens) - start
        for slot, position in enumerate(range(start, len(tokens))):
            batch.token[slot], batch.pos[slot] = tokens[position], position
            batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, 0
            batch.logits[slot] = position >= len(tokens) - rows
        if llama_cpp.llama_decode(self._context, batch) != 0:
            raise SdcpError(f"llama.cpp cannot decode {len(tokens)} tokens")
        self.held = list(tokens)
        values = llama_cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(values, (rows, self._vocab))


def decode(
    target: Model,
    draft: Model | None,
    setting: tuple[int, float],
    stop: Collection[int],
    prompt: list[int],
    max_tokens: int,
) -> tuple[list[int], Run]:
    began = time.perf_counter()
    length, least = setting
    tokens, end = list(prompt), len(prompt) + max_tokens
    deliveries: list[tuple[float, int]] = []
    while len(tokens) < end and not (deliveries and tokens[-1] in stop):
        guess: list[int] = []
        while draft is not None and len(guess) < min(length, end - len(tokens) - 1):
            row = draft.logits(tokens + guess, 1)[0]
            guess.append(int(row.argmax()))
            if least and 1 / np.exp(row - row[guess[-1]]).sum() < least:
                break
        choices = target.logits(tokens + guess, len(guess) + 1).argmax(axis=1).tolist()
        emitted = choices[: common_prefix(guess, choices) + 1]
        stops = [index for index, token in enumerate(emitted) if token in stop]
        emitted = emitted[: stops[0] + 1] if stops else emitted
        tokens += emitted
        deliveries.append((time.perf_counter() - began, len(emitted)))
    return tokens[len(prompt) :], Run(deliveries)


def contenders(
    target: Path, draft: Path, stop: Collection[int], trials: Sequence[list[int]]
) -> dict[str, Generate]:
    def generate(
        big: Model, small: Model | None, setting: tuple[int, float], prompt: list[int], count: int
    ) -> Run:
        return decode(big, small, setting, stop, prompt, count)[1]

    targets = {f"flash attention {on}": Model(target, "F16", on == "on") for on in ("on", "off")}
    for model in targets.values():
        model.logits(trials[0][:1], 1)  # pages the weights in
    alone = {name: partial(generate, model, None, (0, 0.0)) for name, model in targets.items()}
    label, best = fastest("llama.cpp", alone, trials[:1], _TRIAL_TOKENS // 2)
    flash = best is alone["flash attention on"]
    big = targets[f"flash attention {'on' if flash else 'off'}"]
    small = Model(draft, "Q8_0", flash)
    drafted = {f"M {m}, p {p}": partial(generate, big, small, (m, p)) for m, p in _SETTINGS}
    return dict([(label, best), fastest("llama.cpp with draft", drafted, trials, _TRIAL_TOKENS)])
