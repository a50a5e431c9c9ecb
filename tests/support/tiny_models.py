"""Seeded random checkpoints of every tested family, and transformers' answers for them."""

import functools
from pathlib import Path

import torch
import transformers

from tests.support.tiny_tokenizer import EOS, TOKENIZER_SIZE, save_tokenizer

# Two float32 implementations differ by about 1e-5 on logits of this size.
NEAR_TIE = 1e-3

_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_CONFIGS = {
    "llama": _DECODER,
    "qwen2": {**_DECODER, "tie_word_embeddings": True},
    "qwen3": {**_DECODER, "head_dim": 24},
    "mistral": {**_DECODER, "sliding_window": 12},
    "gemma3": {
        **_DECODER,
        "head_dim": 16,
        "query_pre_attn_scalar": 12,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": _DECODER,
    "mixtral": {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
}
FAMILIES = tuple(_CONFIGS)


def tiny_model(
    folder, family="llama", seed=0, vocab=TOKENIZER_SIZE, context=256, dtype="float32", **config
):
    """Saves a checkpoint and its tokenizer. `family` may be any other model type, too."""
    settings = {
        **_CONFIGS.get(family, _DECODER),
        "vocab_size": vocab,
        "n_positions" if family == "gpt2" else "max_position_embeddings": context,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": EOS,
        **config,
    }
    model_type = "gemma3_text" if family == "gemma3" else family
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **settings)
    )
    _randomise(model, family, seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    save_tokenizer(Path(folder))
    return Path(folder)


@torch.no_grad()
def _randomise(model, family, seed):
    """The default initialisation repeats one token for ever, whatever came before it."""
    generator = torch.Generator().manual_seed(seed)
    gemma = int("gemma" in family)  # scales its embeddings, and adds one to its norm weights
    root_width = model.config.hidden_size**0.5
    embedding_std = 0.5 / root_width if gemma else 0.5
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if any(part in name for part in ("embed", "wte", "wpe", "lm_head")):
            weight.copy_(noise * embedding_std)
        elif name.endswith("bias"):
            weight.copy_(noise * 0.1)
        elif name.endswith(("model.norm.weight", "ln_f.weight")):
            # Logits get a deviation of 3. The signs keep a tied head from echoing its input.
            weight.copy_(noise.sign() * 3 / (embedding_std * root_width) - gemma)
        elif weight.ndim == 1:
            weight.copy_(1 + noise * 0.2 - gemma)
        else:
            # Stronger attention would drown the last token, and the output would fall into a loop.
            gain = 0.5 if name.endswith(("o_proj.weight", "attn.c_proj.weight")) else 1.2
            weight.copy_(noise * gain / weight.shape[0 if family == "gpt2" else -1] ** 0.5)


@functools.lru_cache(maxsize=2)
def _reference(folder):
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


@torch.inference_mode()
def reference_logits(folder, tokens):
    """transformers' float32 logits after each token, as a [tokens, vocab] array."""
    return _reference(str(folder))(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()


def reference_greedy(folder, prompt, count):
    """transformers' next `count` float32 greedy tokens. It does not stop at EOS."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(folder, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def assert_greedy(folder, prompt, tokens):
    """Each of `tokens` is transformers' choice after those before it, or in a near-tie with it."""
    assert len(tokens) > 0, "there is no output to check"
    rows = reference_logits(folder, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    for index, (token, row) in enumerate(zip(tokens, rows, strict=True)):
        gap = row.max() - row[token]
        assert gap <= NEAR_TIE, f"output {index} is {token}, {gap:.4f} below {row.argmax()}"
