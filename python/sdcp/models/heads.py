"""Finds prediction heads, which draft from the target's hidden states inside its engine."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sdcp.errors import ModelError
from sdcp.models.checkpoint import Checkpoint
from sdcp.models.folder import head_method
from sdcp.models.hub import locate

MTP = "mtp"  # names the multi-token prediction layers in the target's own checkpoint
_MTP_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules")


@dataclass(frozen=True)
class Head:
    """A prediction head, and the digest by which a contract may name it as a drafter."""

    name: str
    method: str  # mtp, eagle3 or dflash
    folder: Path | None  # None for the target's own
    model: bytes


def is_head(name: str) -> bool:
    """Whether a draft's name is that of a head. It may block to fetch a configuration."""
    return name == MTP or _method(Checkpoint(locate(name, weights=False))) is not None


def check_head(name: str, target: Checkpoint) -> None:
    """Raises ModelError unless this is a head that fits the target. It needs no weights."""
    if target.is_gguf:
        raise ModelError(f"the head {name} needs the target's safetensors, not a GGUF file")
    own = target.text_config
    if name == MTP:
        if not any(own.get(key) or target.config.get(key) for key in _MTP_KEYS):
            raise ModelError(f"{target.folder} has no multi-token prediction layers for {MTP}")
        return
    head = Checkpoint(locate(name, weights=False))
    if _method(head) is None:
        raise ModelError(f"{name} is no EAGLE-3 or DFlash head; run it with `sdcp drafter`")
    layers: dict[str, Any] = head.config.get("transformer_layer_config") or head.config
    width = head.config.get("target_hidden_size") or layers.get("hidden_size")
    if width and own.get("hidden_size") not in (None, width):
        raise ModelError(
            f"the head {name} is for a target of width {width}, not {own['hidden_size']}"
        )


def describe_head(name: str, target_weights: bytes) -> Head:
    """Identifies a checked head. The first call blocks to download and hash its weights."""
    if name == MTP:
        return Head(name, MTP, None, hashlib.sha256(b"SDCP-MTP-1\0" + target_weights).digest())
    checkpoint = Checkpoint(locate(name))
    return Head(name, _method(checkpoint) or "", checkpoint.folder, checkpoint.digest())


def _method(checkpoint: Checkpoint) -> str | None:
    return None if checkpoint.is_gguf else head_method(checkpoint.config)
