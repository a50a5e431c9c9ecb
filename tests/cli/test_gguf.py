"""GGUF models as target and drafter, beside safetensors: the drafter never changes the output."""

import os
import signal

import pytest

from sdcp import LLM, Params, SdcpError, Settings
from tests.cli.test_faults import Midway, serve_undisturbed
from tests.support.tiny_gguf import as_folder, sentencepiece, tiny_gguf

GREEDY = Params(max_tokens=32, ignore_eos=True)
SEEDED = Params(max_tokens=32, ignore_eos=True, temperature=1, seed=7)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One model in three forms, and another of the same vocabulary."""
    base = tmp_path_factory.mktemp("gguf")
    return {
        "Q8_0": tiny_gguf(base / "q8.gguf", "qwen3"),
        "Q4_0": tiny_gguf(base / "q4.gguf", "qwen3", kind="Q4_0", tensors_per_part=10),
        "folder": as_folder(tiny_gguf(base / "f32.gguf", "qwen3", kind="F32"), base / "folder"),
        "wrong": tiny_gguf(base / "wrong.gguf", seed=1),
    }


def generate(target, draft):
    """The tokens of both requests, and the share of drafted tokens that were accepted."""
    with LLM(target, draft, Settings(always_speculate=True)) as llm:
        results = [llm.generate("Hello", params) for params in (GREEDY, SEEDED)]
    drafted = sum(each.drafted for each in results)
    accepted = sum(each.accepted for each in results) / drafted if drafted else None
    return [each.token_ids for each in results], accepted


@pytest.mark.parametrize(
    ("target", "drafts"),
    [
        ("Q4_0", ["folder"]),
        pytest.param("Q4_0", ["Q8_0", "wrong"], marks=pytest.mark.full),
        pytest.param("folder", ["Q8_0", "Q4_0", "wrong"], marks=pytest.mark.full),
    ],
    ids=str,
)
def test_the_output_is_the_targets_with_any_drafter(models, target, drafts):
    alone, accepted = generate(models[target], "none")
    assert accepted is None and len(set(alone[0])) > 8 and alone[0] != alone[1]
    for draft in drafts:
        tokens, accepted = generate(models[target], models[draft])
        assert tokens == alone
        assert (accepted > 0.15) == (draft != "wrong"), accepted


@pytest.mark.full
def test_a_schema_is_followed_and_a_foreign_drafter_refused(models, tmp_path):
    with LLM(models["Q4_0"], models["Q8_0"]) as llm:
        result = llm.generate("Hello", Params(grammar='start: "yes" | "no"', max_tokens=8))
    assert result.text in ("yes", "no") and result.finish_reason == "stop"
    foreign = tiny_gguf(tmp_path / "foreign.gguf", tokenizer=sentencepiece({"a": 0}))
    with pytest.raises(SdcpError, match="different tokenizers"), LLM(models["folder"], foreign):
        pass


@pytest.mark.full
def test_a_failover_does_not_change_the_output(models, shell):
    served = serve_undisturbed(shell, models["Q4_0"], models["Q8_0"])
    midway = Midway(served)
    for pid in set(midway.verifier_of.values()):
        os.kill(pid, signal.SIGKILL)
    midway.finish()
    assert served.status()["counters"]["failovers"] >= 2


@pytest.mark.full
def test_serve_refuses_a_cut_file_in_one_line(shell, tmp_path):
    os.truncate(path := tiny_gguf(tmp_path / "cut.gguf"), 50_000)
    assert f"{path} is cut short" in shell.refusal("serve", "--target", path, "--port", 0)
