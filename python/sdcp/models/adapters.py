"""Finds, checks and identifies LoRA adapters: PEFT folders, and GGUF files of them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from sdcp.errors import ModelError
from sdcp.models.digests import cbor_digest, weights_digest
from sdcp.models.files import read_json
from sdcp.models.hub import locate_files

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Each changes more than low-rank terms do, and an engine might skip that without a word.
_NOT_PLAIN = (
    *("use_dora", "modules_to_save", "alpha_pattern", "rank_pattern"),
    *("alora_invocation_tokens", "layer_replication", "lora_bias"),
)


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter that is served as a model of its own."""

    name: str
    path: Path  # a PEFT folder or a GGUF file
    model: bytes  # the digest that contracts have for the target with this adapter
    rank: int | None = None  # None for a GGUF file


def locate_adapter(source: str) -> Path:
    """A checked adapter's folder or file, given that or its name on the hub. It blocks."""
    if source.endswith(".gguf"):
        from sdcp.models.gguf.reader import check_adapter

        check_adapter(path := Path(source).expanduser().absolute())
        return path
    folder = locate_files(source, (_CONFIG, _WEIGHTS), "adapter")
    config = read_json(folder / _CONFIG)
    if config.get("peft_type") != "LORA" or type(config.get("r")) is not int:
        raise ModelError(f"{folder / _CONFIG} is not of a LoRA adapter: it needs peft_type and r")
    if key := next(filter(config.get, _NOT_PLAIN), None):
        raise ModelError(f"adapter {source} has {key}; merge it into its model to serve it")
    return folder


def describe_adapter(name: str, path: Path, base: bytes) -> Adapter:
    """Identifies a located adapter together with the weights, `base`, that it is added to."""
    files = [path / _CONFIG, path / _WEIGHTS] if path.is_dir() else [path]
    parts = cbor_digest([base, *(weights_digest([file]) for file in files)])
    rank = read_json(path / _CONFIG)["r"] if path.is_dir() else None
    return Adapter(name, path, hashlib.sha256(b"SDCP-LORA-1\0" + parts).digest(), rank)
