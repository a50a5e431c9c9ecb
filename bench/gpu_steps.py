"""What a pass of the torch path costs under each option, on random weights. `bench.gpu` runs it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from bench.measure import hardware, interleave, per_call_s, print_table, ratio, spread
from sdcp.engine.base import EngineOptions, Job, Scorer
from sdcp.engine.torch import llama
from sdcp.models.checkpoint import Checkpoint

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The shapes of the default models: the sizes above, heads of KV and vocabulary.
MODELS = {"135M": (576, 1536, 30, 9, 3, 49152), "1.7B": (2048, 8192, 24, 32, 32, 49152)}
SMOKE_MODELS = {"tiny": (32, 64, 1, 2, 1, 256)}
PLAIN = EngineOptions(dtype="bfloat16")
VARIANTS = {
    "plain": PLAIN,
    "full logits": replace(PLAIN, device_logits=False),
    "graphs": replace(PLAIN, cuda_graphs=True),
    "flex": replace(PLAIN, flex_attention=True),
    "graphs and flex": replace(PLAIN, cuda_graphs=True, flex_attention=True),
}


def random_model(folder: Path, shape: tuple[int, ...], device: str) -> Checkpoint:
    sizes = dict(zip((*SIZES, "num_key_value_heads", "vocab_size"), shape, strict=True))
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return Checkpoint(folder)


def pass_s(scorer: Scorer, jobs: list[Job], at_least_s: float) -> Callable[[], float]:
    return per_call_s(lambda: scorer.score(jobs), at_least_s)


def report(device: str, scratch: Path) -> None:
    smoke = device == "cpu"
    streams, context, runs, sample_s = (2, 20, 1, 0.0) if smoke else (32, 500, 7, 0.1)
    prompt = [index % 256 for index in range(context)]
    passes = {f"prefill of {context}": [Job(0, 0, prompt, 1)]}
    for count, rows in ((1, 1), (1, 5), (streams, 1), (streams, 5)):
        jobs = [Job(stream, context, prompt[:rows], rows) for stream in range(count)]
        passes[f"{count} x {rows} rows after {context}"] = jobs
    print(hardware())
    for model, shape in (SMOKE_MODELS if smoke else MODELS).items():
        checkpoint, scorers, table = random_model(scratch / model, shape, device), {}, []
        for name, options in VARIANTS.items():
            options = replace(options, kv_tokens=streams * (context + 32))
            scorers[name] = llama.load(checkpoint, options, device)
            for stream in range(streams):
                scorers[name].score([Job(stream, 0, prompt, 1)])
        for title, jobs in passes.items():
            contenders = {name: pass_s(each, jobs, sample_s) for name, each in scorers.items()}
            samples = interleave(contenders, runs)
            plain = samples.pop("plain")
            gains = [ratio(plain, seconds) for seconds in samples.values()]
            table.append([title, spread([seconds * 1e3 for seconds in plain]), *gains])
        print_table([model, "plain, ms", *(f"{name}, speed-up" for name in samples)], table)
