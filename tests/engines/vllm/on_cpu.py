"""Runs a benchmark on vLLM without a GPU. The arguments are its module and its flags."""

import os
import sys

from tests.engines.serving import VLLM_ARGS, VLLM_ON_CPU, VLLM_PYTHON, engine_flags

if __name__ == "__main__":
    args = engine_flags(VLLM_ARGS | {"kv-cache-memory-bytes": 1 << 30})
    command = [VLLM_PYTHON, "-m", sys.argv[1], "--dtype=float32", *args, *sys.argv[2:]]
    os.execve(VLLM_PYTHON, command, os.environ | VLLM_ON_CPU)
