"""Which engine a model gets, and the refusals that come before its weights are needed."""

import json
import shutil
from importlib import metadata

import pytest

from sdcp import SdcpError, Settings
from sdcp.cluster import engine_choice
from sdcp.cluster.catalog import gather
from sdcp.cluster.engine_choice import choose
from sdcp.config.settings import EngineSettings
from sdcp.engine import load as builtin
from sdcp.engine.spec import Neighbours
from sdcp.models import Checkpoint
from tests.engines import checkpoints
from tests.support.tiny_gguf import tiny_gguf

QUANTISED = {"quantization_config": {"quant_method": "fp8"}}
HYBRID = {"text_config": {"layer_types": ["linear_attention", "full_attention"]}}


@pytest.fixture
def bare(target, tmp_path):
    """Makes a copy of the target that has no weights, with changes to its configuration."""

    def make(name="bare", **changes):
        folder = shutil.copytree(target, tmp_path / name, ignore=lambda *_: ["model.safetensors"])
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    return make


@pytest.fixture
def installed(monkeypatch):
    """Stands in for both extras being there."""
    versions, version = {"vllm": "0.36.2", "llama-cpp-python": "0.3.38"}, metadata.version
    monkeypatch.setattr(engine_choice, "_is_installed", lambda _: True)
    monkeypatch.setattr("sdcp.engine.vllm.load.check_architecture", lambda *_: None)
    monkeypatch.setattr(metadata, "version", lambda name: versions.get(name) or version(name))
    return versions


def refusal(target, **settings):
    with pytest.raises(SdcpError) as raised:
        gather(Settings(target=str(target), **settings), print)
    return str(raised.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (QUANTISED, "is quantised"),
        (HYBRID, "has linear_attention layers"),
        ({"model_type": "mamba", "state_size": 16}, "has recurrent layers"),
        ({"model_type": "invented"}, "transformers does not know"),
    ],
)
def test_what_only_vllm_runs_is_refused_with_its_extra_or_given_to_it(
    bare, request, changes, cause
):
    said = refusal(folder := bare(**changes))
    assert cause in said and said.endswith("install sdcp's extra `vllm` for vllm")
    request.getfixturevalue("installed")
    assert choose(Checkpoint(folder), EngineSettings()) == "vllm"
    assert refusal(folder, engine=EngineSettings(factory="builtin")).endswith("use --engine vllm")


def test_our_own_is_chosen_where_it_is_fast(bare, installed, monkeypatch):
    fused, general = Checkpoint(bare()), Checkpoint(bare("general", model_type="phi3"))
    assert [choose(each, EngineSettings()) for each in (fused, general)] == ["builtin"] * 2
    monkeypatch.setattr(builtin, "_cuda_devices", lambda: 1)  # stands in for a GPU
    assert [choose(each, EngineSettings()) for each in (fused, general)] == ["builtin", "vllm"]
    assert choose(fused, EngineSettings(), has_adapters=True) == "vllm"
    assert choose(fused, EngineSettings(), has_head=True) == "vllm"
    assert choose(fused, EngineSettings(args=("--enforce-eager",))) == "vllm"


def test_a_gguf_file_gets_llama_cpp_for_what_ours_lacks(tmp_path, installed):
    plain, other = tiny_gguf(tmp_path / "a.gguf"), tiny_gguf(tmp_path / "b.gguf", "gemma3")
    on_cpu = EngineSettings(device="cpu")
    assert choose(Checkpoint(plain), on_cpu) == "builtin"
    assert choose(Checkpoint(other), on_cpu) == "llama.cpp"
    assert choose(Checkpoint(plain), EngineSettings(device="cuda")) == "llama.cpp"
    assert "vllm needs safetensors" in refusal(plain, engine=EngineSettings(factory="vllm"))


def test_an_engine_that_is_asked_for_must_be_there(bare, tmp_path):
    assert "extra `vllm`" in refusal(bare(), engine=EngineSettings(factory="vllm"))
    file = tiny_gguf(tmp_path / "a.gguf")
    assert "extra `llama`" in refusal(file, engine=EngineSettings(factory="llama.cpp"))


def test_an_untested_version_is_refused_or_passed_over(bare, tmp_path, installed, monkeypatch):
    general, file = bare(model_type="phi3"), tiny_gguf(tmp_path / "a.gguf")
    assert "not by kv_tokens" in refusal(
        general, engine=EngineSettings(factory="vllm", kv_tokens=9)
    )
    assert "--temp=1 is none of" in refusal(file, engine=EngineSettings(args=("--temp=1",)))
    installed |= {"vllm": "0.360.1", "llama-cpp-python": "0.3.16"}
    said = refusal(general, engine=EngineSettings(factory="vllm"))
    assert said == "sdcp works with vLLM 0.36.x, and 0.360.1 is installed"
    assert "0.3.38, and 0.3.16 is" in refusal(file, engine=EngineSettings(factory="llama.cpp"))
    monkeypatch.setattr(builtin, "_cuda_devices", lambda: 1)
    assert {choose(Checkpoint(each), EngineSettings()) for each in (general, file)} == {"builtin"}


def test_engines_on_one_gpu_divide_what_their_weights_leave():
    assert Neighbours(2, 0.9, count=1).leave(50, 72) == 64
    assert Neighbours(50, 0.1, count=1).leave(2, 72) == 8


def test_a_head_must_fit_its_target(bare, tmp_path, installed):
    head, target = str(checkpoints.dflash(tmp_path / "head")), bare()
    assert "no multi-token prediction layers" in refusal(target, draft=("mtp",))
    assert "for a target of width 128, not 64" in refusal(target, draft=(head,))
    assert "runs one prediction head" in refusal(target, draft=(head, "mtp"))
    assert "is no EAGLE-3 or DFlash head" in refusal(target, head=str(target))
    assert "needs the target's safetensors" in refusal(tiny_gguf(tmp_path / "a.gguf"), head="mtp")


def test_an_adapter_is_checked_and_named_by_its_content_and_its_base(tmp_path, installed):
    bases = [checkpoints.dense(tmp_path / f"base-{seed}", seed=seed) for seed in (0, 1)]
    lora, _ = checkpoints.adapter(tmp_path / "lora", bases[0], 1)

    def digest(base, source):
        settings = Settings(target=str(base), adapters=(f"tuned={source}",))
        return gather(settings, print).cards[str(base)].adapters[0].model

    def changed(name, **changes):
        file = shutil.copytree(lora, tmp_path / name) / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        return file.parent

    assert digest(bases[0], lora) == digest(bases[0], changed("copy"))
    others = [digest(bases[1], lora), digest(bases[0], changed("scaled", lora_alpha=1))]
    assert len({digest(bases[0], lora), *others}) == 3
    for adapter, cause in (
        ("tuned", "needs the adapter tuned as tuned=ADAPTER"),
        (f"tuned={changed('dora', use_dora=True)}", "has use_dora"),
        (f"tuned={bases[1]}", "it has no adapter_config.json"),
        (f"tuned={tiny_gguf(tmp_path / 'a.gguf')}", "is no LoRA adapter"),
        (f"{bases[0]}={lora}", "two targets are called"),
    ):
        assert cause in refusal(bases[0], adapters=(adapter,))
    assert "must be a GGUF file" in refusal(tmp_path / "a.gguf", adapters=(f"tuned={lora}",))
