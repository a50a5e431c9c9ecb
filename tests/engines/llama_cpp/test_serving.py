"""Tiny models on llama.cpp, through the whole protocol."""

import pytest

from tests.engines.checks import (
    LONG,
    ask,
    check_adapters,
    check_fails_when_broken,
    check_parameters,
    check_prompt_logprobs,
    check_rollback,
    metric,
)
from tests.engines.llama_cpp.test_scorer import TOLERANCE
from tests.engines.serving import ORACLE
from tests.support.commands import until

pytestmark = [pytest.mark.full, pytest.mark.llama]


def test_a_hybrid_gets_llama_cpp_unasked_as_target_and_as_draft(llama, files):
    """Six sessions share four slots. The draft's own KV is coarser, and it copies from the text."""
    file = files / "hybrid.gguf"
    api = llama.serve(file, "--draft", file, "--draft-engine-arg=-ctk=q4_0")
    assert [each["engine"] for each in api.alive()] == ["llama.cpp 0.3.38"] * 2
    check_rollback(api, files / "hybrid", tolerance=TOLERANCE, max_tokens=60)
    check_parameters(api, files / "hybrid")
    check_prompt_logprobs(api, files / "hybrid", tolerance=TOLERANCE, max_tokens=3)
    check_fails_when_broken(api, files / "hybrid", llama.fault, "state", max_tokens=100)
    assert "llama.cpp 0.3.38, cpu, llama.cpp cpu kv=f32" in llama.run("status", "--url", api.url)
    started = [line["message"] for line in api.logged()]
    assert sum("runs on the engine llama.cpp 0.3.38, device cpu" in x for x in started) == 2


def test_adapters_stay_apart_and_their_kv_is_found_in_the_cache(llama, files):
    adapters = [
        f"--adapter={name}={files}/lora-{n}.gguf" for n, name in enumerate(["one", "two"], 1)
    ]
    flags = [*adapters, "--draft", files / "dense", *ORACLE, "--set", "verifier.prefix_tokens=0"]
    api = llama.serve(files / "dense.gguf", *flags)
    merged = {
        "base": files / "dense",
        "one": files / "lora-1-merged",
        "two": files / "lora-2-merged",
    }
    for name in merged:
        usage = ask(api, LONG, max_tokens=1, model=name)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    until(lambda: metric(api, "sdcp_kv_pages_published") == 6, "each model's two pages")
    check_adapters(api, merged, TOLERANCE)
    assert metric(api, "sdcp_kv_pages_loaded") >= 6
    check_fails_when_broken(api, merged["one"], llama.fault, "state", model="one")
