"""transformers' own `generate`, alone and with an assistant model."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional

from bench.peers.tuning import decoding_rate, fastest
from bench.workload import Generate, Run

_TRIAL_TOKENS = 12
_PREFILL_ROWS = 24


class _Clock:
    """A streamer. Its first call carries the prompt."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.calls: list[tuple[float, int]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.calls.append((time.perf_counter() - self.began, tokens.numel()))

    def end(self) -> None:
        pass


def _linear(layer: torch.nn.Linear, rows: torch.Tensor) -> torch.Tensor:
    """torch's 16-bit CPU kernel takes minutes over a long prompt, so that is scored in float32."""
    if rows.shape[-2] <= _PREFILL_ROWS:
        return functional.linear(rows, layer.weight, layer.bias)
    bias = None if layer.bias is None else layer.bias.float()
    return functional.linear(rows.float(), layer.weight.float(), bias).to(rows.dtype)


def _load(folder: Path, dtype: torch.dtype) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    if torch.cuda.is_available():
        return model.cuda()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and dtype != torch.float32:
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
    return model


def _generate(model: Any, assistant: Any, prompt: list[int], max_tokens: int) -> Run:
    ids = torch.tensor([prompt], device=model.device)
    clock = _Clock()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        assistant_model=assistant,
        streamer=clock,
    )
    return Run(clock.calls[1:])


def contenders(
    target: Path, draft: Path, trials: Sequence[list[int]]
) -> list[tuple[str, Generate]]:
    """The name and the generator of transformers at its best dtype: alone, then assisted."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    alone: dict[str, Generate] = {}
    assisted: dict[str, Generate] = {}
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        name = str(dtype).removeprefix("torch.")
        model = _load(target, dtype)
        alone[name] = partial(_generate, model, None)
        assisted[name] = partial(_generate, model, _load(draft, dtype))
        alone[name](trials[0][:4], 2)  # pages the weights in
    found = []
    for label, by_dtype in (("transformers", alone), ("transformers with assistant", assisted)):
        rates = {
            name: decoding_rate(trials[:1], _TRIAL_TOKENS, generate)
            for name, generate in by_dtype.items()
        }
        best = fastest(label, rates)
        found.append((f"{label} ({best})", by_dtype[best]))
    return found
