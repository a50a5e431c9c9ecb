"""Tiny seeded checkpoints in the published formats: a hybrid, heads, adapters, 4-bit weights."""

import json
import shutil

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama

from tests.support.tiny_models import tiny_model

WIDTH, MLP, HEAD, VOCAB = 128, 256, 32, 320
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": MLP,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}


def dense(folder, family="qwen3", **config):
    return tiny_model(folder, family, vocab=VOCAB, **(SIZES | config))


def hybrid(folder):
    """Qwen3.5: three gated DeltaNet layers, one of attention, and one of multi-token prediction."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    dense(
        folder,
        "qwen3_5_text",
        num_hidden_layers=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        rope_parameters=rope | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
    )
    weights = _weights(folder)
    for name, weight in list(weights.items()):
        if name.endswith("A_log"):  # the state fades slowly, so that a wrong one shows
            weight.fill_(-3)
        if ".layers.3." in name:
            weights["mtp.layers.0." + name.partition(".layers.3.")[2]] = weight.clone()
    norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    weights |= {f"mtp.{name}.weight": torch.zeros(WIDTH) for name in norms}
    weights["mtp.fc.weight"] = _random(torch.Generator().manual_seed(1), WIDTH, 2 * WIDTH)
    return _save(folder, _config(folder) | {"mtp_num_hidden_layers": 1}, weights)


def eagle3(folder, target, steps=120):
    """An EAGLE-3 head, trained for a few seconds to continue the target's greedy text."""
    model = transformers.AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)
    generator, layers = torch.Generator().manual_seed(2), [0, 1, 2]
    text = torch.randint(256, (256, 8), generator=generator)
    text = model.generate(text, max_new_tokens=24, min_new_tokens=24, do_sample=False)
    seen = model(text, output_hidden_states=True)
    features = torch.cat([seen.hidden_states[layer] for layer in layers], -1)[:, :-1]
    embedded, wanted = model.model.embed_tokens(text[:, 1:]), seen.logits[:, 1:].softmax(-1)

    config = _head_config("llama", "LlamaForCausalLMEagle3")
    weights = _layer(generator, "midlayer", 2 * WIDTH) | {
        "midlayer.hidden_norm.weight": torch.ones(WIDTH),
        "norm.weight": torch.ones(WIDTH),
        "fc.weight": 0.1 * _random(generator, WIDTH, 3 * WIDTH),
        "lm_head.weight": _random(generator, VOCAB, WIDTH),
    }
    # Keys that equal their queries make each position attend to itself from the start.
    keys = weights["midlayer.self_attn.k_proj.weight"].mul_(1.5).view(2, HEAD, -1)
    weights["midlayer.self_attn.q_proj.weight"] = keys.repeat_interleave(2, 0).flatten(0, 1)
    rotary = modeling_llama.LlamaRotaryEmbedding(transformers.LlamaConfig(**config))
    turns = rotary(embedded, torch.arange(embedded.shape[1])[None])

    def times(name, values):
        return F.linear(values, weights[f"{name}.weight"])

    def norm(values):
        return F.rms_norm(values, [WIDTH])

    def forward(rows):
        state = times("fc", features[rows])
        both = torch.cat([norm(embedded[rows]), norm(state)], -1)
        q, k, v = (
            times(f"midlayer.self_attn.{x}_proj", both).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for x in "qkv"
        )
        q, k = modeling_llama.apply_rotary_pos_emb(q, k, *turns)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        state = state + times("midlayer.self_attn.o_proj", mixed.transpose(1, 2).flatten(2))
        gate, up = (times(f"midlayer.mlp.{x}_proj", norm(state)) for x in ("gate", "up"))
        return times("lm_head", norm(state + times("midlayer.mlp.down_proj", F.silu(gate) * up)))

    optimiser = torch.optim.Adam(
        [w.requires_grad_() for w in weights.values() if w.ndim == 2], 5e-3
    )
    for _ in range(steps):
        rows = torch.randint(len(text), (48,), generator=generator)
        optimiser.zero_grad()
        F.cross_entropy(forward(rows).flatten(0, 1), wanted[rows].flatten(0, 1)).backward()
        optimiser.step()
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": layers}
    return _save(folder, config | {"draft_vocab_size": VOCAB}, weights)


def dflash(folder):
    """A DFlash head with random weights, for a target of three layers or more."""
    generator = torch.Generator().manual_seed(3)
    ones = ("hidden_norm", "norm")
    weights = _layer(generator, "layers.0", WIDTH) | {
        "fc.weight": _random(generator, WIDTH, 2 * WIDTH),
        **{f"{name}.weight": torch.ones(WIDTH) for name in ones},
        **{f"layers.0.self_attn.{x}_norm.weight": torch.ones(HEAD) for x in "qk"},
    }
    config = _head_config("qwen3", "DFlashDraftModel") | {
        "block_size": 5,
        "num_target_layers": 3,
        "dflash_config": {"mask_token_id": VOCAB - 1, "target_layer_ids": [0, 1]},
    }
    return _save(folder, config, weights)


def adapter(folder, target, seed, rank=8, also=()):
    """Writes a PEFT folder. Returns it, and a copy of the target into which it is merged."""
    generator, weights, low_rank = torch.Generator().manual_seed(seed), _weights(target), {}
    modules, alpha = ["v_proj", "down_proj", *also], 2 * rank
    for name, weight in weights.items():
        if name.split(".")[-2] in modules:
            down = _random(generator, rank, weight.shape[1]).bfloat16().float()
            up = (0.2 * _random(generator, len(weight), rank)).bfloat16().float()
            weight += alpha / rank * up @ down
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            low_rank |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
    folder.mkdir()
    save_file(low_rank, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    merged = shutil.copytree(target, folder.with_name(f"{folder.name}-merged"))
    return folder, _save(merged, _config(target), weights)


def quantised(folder, target, method, group=64):
    """Writes the target in 4 bits, as gptq or awq. Returns that, and a copy with its values."""

    def words(codes, order=range(8)):
        """Packs each eight neighbours in a row."""
        eights = codes.long().unflatten(1, (-1, 8))[..., list(order)]
        return (eights << 4 * torch.arange(8)).sum(-1).int()

    packed, plain = {}, _weights(target)
    for name, weight in plain.items():
        if not name.endswith("_proj.weight"):
            packed[name] = weight
            continue
        groups = weight.T.unflatten(0, (-1, group))
        scales = (groups.abs().amax(1, keepdim=True) / 7).half().float()
        codes = (groups / scales).round()
        weight.copy_((codes * scales).flatten(0, 1).T)
        codes, zeros = codes.flatten(0, 1) + 8, torch.full_like(scales[:, 0], 8)
        parts = {"qweight": words(codes, [0, 2, 4, 6, 1, 3, 5, 7]), "qzeros": words(zeros)}
        if method == "gptq":
            parts = {"qweight": words(codes.T).T, "qzeros": words(zeros - 1)}
            parts["g_idx"] = torch.arange(len(codes)).int() // group
        parts["scales"] = scales[:, 0].half()
        packed |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
    own = {"sym": True, "desc_act": False} if method == "gptq" else {"zero_point": True}
    stated = {
        "quantization_config": {"quant_method": method, "bits": 4, "group_size": group, **own}
    }
    _save(shutil.copytree(target, folder), _config(target) | stated, packed)
    values = shutil.copytree(target, folder.with_name(f"{folder.name}-values"))
    return folder, _save(values, _config(target), plain)


def _random(generator, outputs, inputs):
    return torch.randn(outputs, inputs, generator=generator) / inputs**0.5


def _layer(generator, prefix, inputs):
    shapes = {
        "self_attn.q_proj": (4 * HEAD, inputs),
        "self_attn.k_proj": (2 * HEAD, inputs),
        "self_attn.v_proj": (2 * HEAD, inputs),
        "self_attn.o_proj": (WIDTH, 4 * HEAD),
        "mlp.gate_proj": (MLP, WIDTH),
        "mlp.up_proj": (MLP, WIDTH),
        "mlp.down_proj": (WIDTH, MLP),
    }
    weights = {name: _random(generator, *shape) for name, shape in shapes.items()}
    weights |= {f"{name}_layernorm": torch.ones(WIDTH) for name in ("input", "post_attention")}
    return {f"{prefix}.{name}.weight": weight for name, weight in weights.items()}


def _head_config(family, architecture):
    sizes = SIZES | {"vocab_size": VOCAB, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **sizes)
    return config.to_dict() | {"architectures": [architecture], "tie_word_embeddings": False}


def _config(folder):
    return json.loads((folder / "config.json").read_text())


def _weights(folder):
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def _save(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: each.detach().contiguous() for name, each in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
