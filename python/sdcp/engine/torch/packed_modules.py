"""Moves the weights of a transformers model onto the CPU kernels, and the rest to float32."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sdcp._native import kernels
from sdcp.engine.torch.compute import Packed

# Experts that are gated MLPs and nothing more. Those of other models stay with torch.
PLAIN_EXPERTS = {"MixtralExperts", "OlmoeExperts", "Qwen2MoeExperts", "Qwen3MoeExperts"}


class PackedLinear(nn.Module):
    """A linear layer on the CPU kernels."""

    def __init__(self, packed: Packed, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = packed
        self.bias = bias
        self.weight = torch.empty(0)  # some models read its dtype and device

    def forward(self, rows: Tensor) -> Tensor:
        out = self._packed.apply(rows.reshape(-1, rows.shape[-1]), self.bias)
        return out.view(*rows.shape[:-1], out.shape[-1])


class PackedEmbedding(nn.Module):
    """A scaled embedding that reads a packed matrix, which a tied head can share."""

    def __init__(self, packed: Packed, scale: float) -> None:
        super().__init__()
        self._packed = packed
        self._scale = scale
        self.weight = torch.empty(0)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self._packed.look_up(tokens.flatten())
        return rows.view(*tokens.shape, rows.shape[-1]) * self._scale


class PackedExperts(nn.Module):
    """The experts of a mixture-of-experts layer on the CPU kernels."""

    def __init__(self, gate_up: list[Packed], down: list[Packed], activation: Any) -> None:
        super().__init__()
        self._gate_up = gate_up
        self._down = down
        self._activation = activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden_states)
        for expert in sorted(set(top_k_index.flatten().tolist())):
            rows, ranks = torch.where(top_k_index == expert)
            gate, up = self._gate_up[expert].apply(hidden_states[rows]).chunk(2, -1)
            mixed = self._down[expert].apply(self._activation(gate) * up)
            out.index_add_(0, rows, mixed * top_k_weights[rows, ranks, None])
        return out


def pack_model(model: Any, cpu: kernels.Cpu, dtype: str) -> None:
    """Packs a model in place, a module at a time, so that each original is freed in turn."""
    tied: dict[tuple[int, torch.Size, tuple[int, ...]], Packed] = {}

    def pack(weight: Tensor) -> Packed:
        # Every original was alive at the start, so equal addresses mean the same weights.
        key = weight.data_ptr(), weight.shape, weight.stride()
        if key not in tied:
            tied[key] = Packed(weight, cpu, dtype)
        return tied[key]

    def replacement(module: Any) -> nn.Module | None:
        # Exact types only, since a subclass may compute something else.
        if type(module) is nn.Linear:
            return PackedLinear(pack(module.weight), module.bias)
        if type(module) is Conv1D:
            return PackedLinear(pack(module.weight.T), module.bias)
        if type(module) is nn.Embedding and module is embedding:
            return PackedEmbedding(pack(module.weight), 1.0)
        if type(module).__name__.endswith("ScaledWordEmbedding"):
            # The buffer was rounded to the checkpoint's dtype; the scalar was not.
            scale = getattr(module, "scalar_embed_scale", module.embed_scale)
            return PackedEmbedding(pack(module.weight), float(scale))
        if type(module).__name__ in PLAIN_EXPERTS:
            gate_up, down = map(pack, module.gate_up_proj), map(pack, module.down_proj)
            return PackedExperts(list(gate_up), list(down), module.act_fn)
        return None

    embedding = model.get_input_embeddings()
    for name in [name for name, _ in model.named_modules()]:
        try:
            module = model.get_submodule(name)
        except AttributeError:  # it was inside a module that has been replaced
            continue
        if packed := replacement(module):
            model.set_submodule(name, packed)
    for tensor in [*model.parameters(), *model.buffers()]:
        # Always a copy: one view into the mapped checkpoint would keep all of it in memory.
        wide = torch.float32 if tensor.is_floating_point() else tensor.dtype
        tensor.data = tensor.data.to(wide, copy=True)
