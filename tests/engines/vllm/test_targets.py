"""Targets on vLLM's own scheduler and model runner, through the whole protocol."""

import pytest

from tests.engines import checkpoints
from tests.engines.checks import (
    LONG,
    OTHER,
    ask,
    check_adapters,
    check_fails_when_broken,
    check_logprobs,
    check_prompt_logprobs,
    check_rollback,
    metric,
    together,
)
from tests.engines.serving import ORACLE

pytestmark = [pytest.mark.full, pytest.mark.vllm, pytest.mark.timeout(600)]


def test_adapters_and_keys_stay_apart(vllm, dense, tmp_path):
    one = checkpoints.adapter(tmp_path / "lora-1", dense, 1, 4)
    two = checkpoints.adapter(tmp_path / "lora-2", dense, 2, 8, also=["lm_head"])
    adapters = ["--adapter", f"one={one[0]}", "--adapter", f"two={two[0]}"]
    keys = ["--api-key", "first-key", "--api-key", "second-key"]
    api = vllm.serve(dense, *adapters, *keys, "--draft", dense, *ORACLE, key="first-key")
    check_adapters(api, {"base": dense, "one": one[1], "two": two[1]})

    api.http.headers["authorization"] = "Bearer second-key"
    usages = [ask(api, LONG, max_tokens=1, model="one")["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 64]
    check_fails_when_broken(api, one[1], vllm.fault, "attention", model="one")


def test_preempted_sessions_go_on(vllm, dense):
    """KV holds 192 tokens, and three sessions grow to 75 each."""
    flags = ["--engine", "vllm", "--draft", dense, *ORACLE]
    api = vllm.serve(dense, *flags, num_gpu_blocks_override=7, max_model_len=128)
    prompts = [OTHER[n:] + OTHER[:n] for n in range(3)]
    choices = together(*(lambda p=p: ask(api, p, max_tokens=45, logprobs=0) for p in prompts))
    assert metric(api, "sdcp_kv_preemptions") > 0
    for prompt, choice in zip(prompts, choices, strict=True):
        check_logprobs(dense, prompt, choice, 2e-3)
    prompts = [LONG[n:] + LONG[:n] for n in range(3)]
    together(*(lambda p=p: check_prompt_logprobs(api, dense, p, max_tokens=2) for p in prompts))
    # Prompts of one token have no prefill, and here some must wait for KV.
    prompts = [[token] for token in range(7)]
    choices = together(*(lambda p=p: ask(api, p, max_tokens=6, logprobs=0) for p in prompts))
    for prompt, choice in zip(prompts, choices, strict=True):
        check_logprobs(dense, prompt, choice, 2e-3)
    check_fails_when_broken(api, dense, vllm.fault, "attention")


def test_a_mixture_of_experts(vllm, tmp_path):
    target = checkpoints.dense(tmp_path / "moe", "qwen3_moe", **checkpoints.EXPERTS)
    api = vllm.serve(target, "--engine", "vllm", "--draft", target, *ORACLE)
    check_rollback(api, target)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_quantised_checkpoint_gets_vllm_unasked(vllm, dense, tmp_path, method):
    target, values = checkpoints.quantised(tmp_path / method, dense, method)
    api = vllm.serve(target, "--draft", values, *ORACLE, dtype="float16")
    assert method in api.alive()[0]["precision"]
    check_rollback(api, values, tolerance=0.1)
