"""Compiles every kernel for a GPU that is not there, and prints what each takes of it as JSON.

python -m tests.engine.torch.tuned.compiling CAPABILITY SHAPE...

The launches are those of real passes, on fake tensors.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.launches import LLAMA_8B, fake_gpu, fake_scorer
from sdcp.engine.base import Coupling, Job
from sdcp.engine.llama.config import parse

HEADS = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
SHAPES = {
    "llama-8b": ("llama", torch.bfloat16, (4096, 32, 8, 128)),
    "llama-1b": ("llama", torch.bfloat16, (2048, 32, 8, 64)),
    "qwen2-7b": ("qwen2", torch.float16, (3584, 28, 4, 128)),
    "qwen3-32b": ("qwen3", torch.bfloat16, (5120, 64, 8, 128)),
    "smollm-float32": ("llama", torch.float32, (576, 9, 3, 64)),
    "wide-heads": ("llama", torch.bfloat16, (3072, 12, 4, 256)),
}


def launches(capability, family, dtype, sizes):
    config = LLAMA_8B | dict(zip(HEADS, sizes, strict=True))
    config = parse(config | {"model_type": family, "num_hidden_layers": 2})
    with fake_gpu(divmod(capability, 10)) as recorder:
        scorer = fake_scorer(config, dtype, recorder)
        job = Job(0, 0, [0] * 5, 5)
        scorer.score([job])
        job.coupling = Coupling(bytes(32), 0, 1000, 0, 1000)
        scorer.score([job])
        return recorder.take().launches


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(dump, text=True)))
    return {
        "kernel": compiled.name,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": compiled.metadata.shared,
    }


def main(capability, *shapes):
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    found = {}
    for shape in shapes:
        for kernel, args, kwargs in launches(target.arch, *SHAPES[shape]):
            args = [each.dtype if isinstance(each, torch.Tensor) else each for each in args]
            compiled = kernel.warmup(*args, grid=(1,), **kwargs)
            if compiled.hash not in found:
                found[compiled.hash] = {"shape": shape, **resources(compiled)}
    print(json.dumps({"triton": triton.__version__, "kernels": list(found.values())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
