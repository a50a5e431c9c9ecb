"""What no installed engine takes is refused before its weights are downloaded."""

import json

import pytest

from sdcp import SdcpError
from sdcp.cluster import engine_choice
from sdcp.cluster.catalog import gather
from sdcp.config.settings import EngineSettings, Settings

VLLM, NONE = "install sdcp's extra `vllm`", "no engine takes"
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


def refusal(hub, folder, config, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(SdcpError) as caught:
        gather(Settings(target="org/model", **settings), print)
    assert not [path for path in hub.paths if "safetensors" in path]
    return str(caught.value)


@pytest.mark.parametrize(
    ("family", "config", "cause", "engine"),
    [
        ("unheard_of", {}, "does not know: unheard_of", VLLM),
        ("own", {"auto_map": {"AutoConfig": "own.Config"}}, "--trust-remote-code", VLLM),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "by awq", VLLM),
        ("llava", {"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "fp8", VLLM),
        ("llama", {"quantization": {"bits": 4}}, "by mlx", NONE),
        ("bloom", {}, "attention be replaced", VLLM),
        ("falcon", {}, "attention be replaced", VLLM),
        ("lfm2", {"full_attn_idxs": [1]}, "cannot be rolled back", VLLM),
        (
            "qwen3_5",
            {"text_config": {"layer_types": ["linear_attention"]}},
            "linear_attention layers",
            VLLM,
        ),
        ("bert", {"architectures": ["BertModel"]}, "is an encoder", NONE),
        ("t5", {}, "encoder-decoder", NONE),
        ("whisper", {"is_encoder_decoder": True}, "encoder-decoder", NONE),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "Classification", NONE),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal", NONE),
        ("vit", {}, "no causal language model of the type vit", NONE),
    ],
)
def test_a_refusal_names_the_engine(hub, folder, family, config, cause, engine, monkeypatch):
    monkeypatch.setattr(engine_choice, "_is_installed", lambda _: False)
    text = refusal(hub, folder, {"model_type": family, **config})
    assert cause in text and engine in text


def test_what_no_engine_takes_is_not_passed_on_to_vllm(hub, folder, monkeypatch):
    monkeypatch.setattr(engine_choice, "_is_installed", lambda _: True)
    config = {"model_type": "t5", "is_encoder_decoder": True}
    assert NONE in refusal(hub, folder, config, engine=EngineSettings(factory="vllm"))


def test_more_context_than_the_engine_has_is_refused(hub, folder, monkeypatch):
    monkeypatch.setattr(engine_choice, "_is_installed", lambda _: False)
    config = {"model_type": "phi3", "max_position_embeddings": 8192, "rope_scaling": LONGROPE}
    text = refusal(hub, folder, config, max_model_len=5000)
    assert "max_model_len is 5000" in text and "only 4096 tokens" in text and VLLM in text
