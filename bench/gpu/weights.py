"""Writes a target and a drafter of random weights, which agree as often as the plan says.

The layers add little to the residual stream, so it still points along the embedding of the last
token. The head's row for the token that should follow is that same embedding, and so it wins.
"""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from bench.gpu.plan import ACCEPTANCE, Plan, Shape
from bench.gpu.words import write_tokenizer
from bench.measure import cores
from sdcp.models.digests import weights_digest

_WINNING_LOGIT = 32.0  # the others are normal, with this over the root of the width as deviation
_LAYERS_SHARE = 0.3  # at most so much of the embedding's size is added by all layers together
_PIECE_BYTES = 16 << 20  # leave the device at a time; the allocator reuses blocks of this size

Tensors = dict[str, torch.Tensor]


def write_models(plan: Plan, folder: Path, device: str) -> None:
    """Fills `target` and `draft` in `folder`, unless an earlier call has left the same there."""
    marker = folder / "recipe.txt"
    recipe = repr((plan.target, plan.draft, ACCEPTANCE, _WINNING_LOGIT, _LAYERS_SHARE))
    if marker.exists() and marker.read_text() == recipe:
        print(f"reusing the models in {folder}")
        return
    marker.unlink(missing_ok=True)
    _write_model(folder / "target", plan.target, plan.target_next, device)
    _write_model(folder / "draft", plan.draft, plan.draft_next, device)
    write_tokenizer([folder / "target", folder / "draft"], plan.target.vocab)
    marker.write_text(recipe)
    print(f"wrote {plan.target.parameters:,} and {plan.draft.parameters:,} weights to {folder}")


def _write_model(folder: Path, shape: Shape, following: Mapping[int, int], device: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    embedding = _normal(shape.vocab, shape.width, 1.0, torch.Generator(device).manual_seed(0))
    embedding /= embedding.square().mean(1, keepdim=True).sqrt()
    shards: list[Callable[[], Tensors]] = [
        lambda: {"model.embed_tokens.weight": embedding},
        partial(_head, embedding, following),
        *(partial(_layer, shape, index, device) for index in range(shape.layers)),
    ]

    def write(number: int) -> dict[str, str]:
        path = folder / f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        _save(tensors := shards[number](), path)
        weights_digest([path])  # which is cached, so that no server's start includes hashing
        return dict.fromkeys(tensors, path.name)

    with ThreadPoolExecutor(min(12, cores())) as pool:
        files = {
            name: file
            for part in pool.map(write, range(len(shards)))
            for name, file in part.items()
        }
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(shape.config, indent=2))


def _normal(rows: int, columns: int, deviation: float, random: torch.Generator) -> torch.Tensor:
    empty = torch.empty(rows, columns, dtype=torch.bfloat16, device=random.device)
    return empty.normal_(0, deviation, generator=random)


def _head(embedding: torch.Tensor, following: Mapping[int, int]) -> Tensors:
    vocab, width = embedding.shape
    before = list(range(vocab))  # a token that is no word follows only itself
    for token, successor in following.items():
        before[successor] = token
    rows = embedding[torch.tensor(before, device=embedding.device)].mul_(_WINNING_LOGIT / width)
    return {"lm_head.weight": rows, "model.norm.weight": torch.ones(width, dtype=torch.bfloat16)}


def _layer(shape: Shape, index: int, device: str) -> Tensors:
    random = torch.Generator(device).manual_seed(1 + index)
    tensors = {}
    for name, (rows, columns) in shape.matrices.items():
        is_output = name.endswith(("o_proj", "down_proj"))
        gain = _LAYERS_SHARE / (2 * shape.layers) ** 0.5 if is_output else 1.0
        tensors[name] = _normal(rows, columns, gain / columns**0.5, random)
    for name in ("input_layernorm", "post_attention_layernorm"):
        tensors[name] = torch.ones(shape.width, dtype=torch.bfloat16)
    return {f"model.layers.{index}.{name}.weight": tensor for name, tensor in tensors.items()}


def _save(tensors: Tensors, path: Path) -> None:
    """Writes safetensors of bfloat16, with calls that all let other threads run."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            for piece in torch.split(tensor.view(torch.uint8).flatten(), _PIECE_BYTES):
                file.write(piece.cpu().numpy().data)
