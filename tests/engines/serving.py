"""Starts `sdcp serve` on llama.cpp or vLLM, in the environments that `.ci` makes for them."""

import os

from tests.engines import faults
from tests.support.commands import ROOT, Served, Shell

ORACLE = ["--draft-engine", "tests.engines.oracle:Oracle", "--set", "drafter.suffix=false"]
VLLM_PYTHON = ROOT / "target/vllm/bin/python"
# The makers' wheel is for CUDA. These make it run on the CPU, with its Triton kernels interpreted.
VLLM_ON_CPU = {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
VLLM_ARGS = {
    "enforce-eager": None,
    "kv-cache-memory-bytes": 1 << 27,
    "max-model-len": 256,
    "max-num-seqs": 7,
    "max-num-batched-tokens": 64,
    "block-size": 32,
    "compilation-config": '{"custom_ops": ["none"]}',
    "kernel-config": '{"enable_jit_warmup": false}',
}
LLAMA_FLOAT32 = {"cache-type-k": "f32", "cache-type-v": "f32", "flash-attn": "off"}


def engine_flags(args, flag="--engine-arg"):
    return [f"{flag}=--{name}" + (f"={value}" if value else "") for name, value in args.items()]


class EngineShell(Shell):
    """A `Shell` whose commands have one of the engines, and can have their rollback broken."""

    def __init__(self, folder, engine):
        super().__init__(folder)
        self.engine, self.fault = engine, self.folder / "fault"
        self.environ |= {faults.VARIABLE: str(self.fault), "HF_HUB_DISABLE_TELEMETRY": "1"}
        self.environ |= {"OMP_NUM_THREADS": "1", "VLLM_CACHE_ROOT": str(ROOT / "target/vllm/cache")}
        if engine == "vllm":
            assert VLLM_PYTHON.exists(), "vLLM is not installed: run .ci/vllm"
            self.program = [VLLM_PYTHON]
            self.environ |= VLLM_ON_CPU | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
            self.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # else each start compiles vLLM
            self.environ.pop("TMPDIR")  # its sockets' paths would be too long
        else:
            self.environ["PYTHONPATH"] += os.pathsep + str(ROOT / "target/llama")
            self.module = "tests.engines.llama_cpp.breakable"

    def flags(self, target, *flags, **args):
        """Those that load a target in float32. `args` are further ones for the engine."""
        args = {name.replace("_", "-"): value for name, value in args.items()}
        own = engine_flags((VLLM_ARGS if self.engine == "vllm" else LLAMA_FLOAT32) | args)
        common = ["--dtype", "float32", "--threads", 1]
        return ["--target", target, *common, *own, *flags]

    def serve(self, target, *flags, instances=2, key=None, **args):
        flags = self.flags(target, "--served-name", "base", *flags, **args)
        return Served(self, *flags, key=key).wait(instances, patience_s=240)
