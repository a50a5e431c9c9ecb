"""Times transformers' own `generate` on the same weights, with a load's streams as one batch."""

import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers

from bench.gpu.plan import Load, Plan
from bench.gpu.report import Sample

_SETTLING_STEPS = 8  # compiling and capturing happen in these
_WINDOWS_IN_PLAN = 4  # its steps are slow and even, so a window has this part of the plan's tokens


class _Clock:
    """A streamer that notes the time of each step. Its first call carries the prompts."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        tokens.tolist()  # waits for the device
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def samples(
    folder: Path,
    device: str,
    plan: Plan,
    loads: Sequence[Load],
    runs: int,
    static: bool,
) -> Iterator[Sample]:
    """Each load is prefilled once, and its runs are windows that follow one another.

    With a `static` cache on a GPU, transformers compiles its step and replays it as a CUDA graph.
    """
    transformers.logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each length of KV
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, attn_implementation="sdpa"
    ).to(device)
    random, window = Random(0), max(1, plan.tokens // _WINDOWS_IN_PLAN)
    _generate(model, plan.prompts(Load(1, plan.short_context), random), 2, static=False)
    for load in loads:
        prompts = plan.prompts(load, random)
        edges = [_SETTLING_STEPS + run * window for run in range(runs + 1)]
        times_s, outputs = _generate(model, prompts, edges[-1] + 1, static)
        setting = (
            "compiled" if hasattr(model, "_compiled_call") else "static" if static else "eager"
        )
        for start, end in itertools.pairwise(edges):
            is_last = end == edges[-1]  # the whole output is judged once
            yield Sample(
                f"transformers, {setting}",
                load,
                tokens_per_s=load.streams * window / (times_s[end] - times_s[start]),
                context=load.context + (start + end) / 2,
                whole_tokens_per_s=None if static else load.streams * len(times_s) / times_s[-1],
                first_token_s=times_s[0],
                last_first_token_s=times_s[0],
                checked=sum(map(len, outputs)) if is_last else 0,
                wrong=sum(map(plan.count_wrong, prompts, outputs)) if is_last else 0,
            )


def _generate(
    model: Any, prompts: list[list[int]], tokens: int, static: bool
) -> tuple[list[float], list[list[int]]]:
    """The seconds up to each step, and the outputs. A prefill keeps only its last row of logits."""
    ids, clock = torch.tensor(prompts, device=model.device), _Clock()
    texts = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=tokens,
        do_sample=False,
        pad_token_id=model.config.eos_token_id,
        cache_implementation="static" if static else None,
        streamer=clock,
    )
    return [at - clock.times[0] for at in clock.times[1:]], texts[:, ids.shape[1] :].tolist()
