"""What is measured: the models' shapes, the text that they write, and the loads put on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

ACCEPTANCE = 0.75
BYTE_TOKENS = 256  # a vocabulary begins with these, goes on with words,
SPECIAL_TOKENS = 256  # and ends with these, of which the first two are BOS and EOS
WEIGHT_BYTES = 2  # bfloat16


class Shape(NamedTuple):
    """The sizes of a Llama 3 model with an untied head."""

    vocab: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    rope_factor: float

    @property
    def kv_width(self) -> int:
        return self.width // self.heads * self.kv_heads

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each matrix of a layer."""
        return {
            "self_attn.q_proj": (self.width, self.width),
            "self_attn.k_proj": (self.kv_width, self.width),
            "self_attn.v_proj": (self.kv_width, self.width),
            "self_attn.o_proj": (self.width, self.width),
            "mlp.gate_proj": (self.mlp_width, self.width),
            "mlp.up_proj": (self.mlp_width, self.width),
            "mlp.down_proj": (self.width, self.mlp_width),
        }

    @property
    def parameters(self) -> int:
        layer = sum(rows * columns for rows, columns in self.matrices.values()) + 2 * self.width
        return self.layers * layer + (2 * self.vocab + 1) * self.width

    @property
    def config(self) -> dict[str, Any]:
        """Its config.json."""
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "torch_dtype": "bfloat16",
            "vocab_size": self.vocab,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": False,
            "bos_token_id": self.vocab - SPECIAL_TOKENS,
            "eos_token_id": self.vocab - SPECIAL_TOKENS + 1,
            "max_position_embeddings": 131_072,
            "rope_theta": 500_000.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": self.rope_factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        }

    def step_bytes(self, streams: int, context: float) -> float:
        """What one step of decoding must read: all weights but the embedding, and all KV."""
        kv = streams * context * self.layers * 2 * self.kv_width
        return (self.parameters - self.vocab * self.width + kv) * WEIGHT_BYTES


class Load(NamedTuple):
    """So many streams at once, each with a prompt of `context` tokens."""

    streams: int
    context: int
    sampled: bool = False

    def __str__(self) -> str:
        return f"{self.streams} x {self.context}{' sampled' if self.sampled else ''}"


@dataclass(frozen=True)
class Plan:
    """The models and sizes of a whole run."""

    title: str
    target: Shape
    draft: Shape
    streams: tuple[int, ...]
    short_context: int
    long_context: int
    tokens: int  # a timed window has so many for each stream,
    least_s: float  # and lasts so long

    @cached_property
    def cycle(self) -> list[int]:
        """Every word once. The target continues any text with the word that follows its last."""
        words = list(range(BYTE_TOKENS, self.target.vocab - SPECIAL_TOKENS))
        Random(0).shuffle(words)
        return words

    @cached_property
    def target_next(self) -> dict[int, int]:
        return dict(zip(self.cycle, [*self.cycle[1:], self.cycle[0]], strict=True))

    @cached_property
    def draft_next(self) -> dict[int, int]:
        """The target's choice after a share `ACCEPTANCE` of words. The rest trade successors."""
        missed = Random(1).sample(self.cycle, round(len(self.cycle) * (1 - ACCEPTANCE)))
        traded = {word: self.target_next[missed[index - 1]] for index, word in enumerate(missed)}
        return self.target_next | traded

    def loads(self, streams: Sequence[int]) -> list[Load]:
        """A greedy load for each number of streams, and a sampled one for the least and most."""
        found = []
        for count in sorted(set(streams)):
            contexts = [self.short_context] * (count == 1) + [self.long_context]
            found += [Load(count, context) for context in contexts]
            if count in (min(streams), max(streams)):
                found.append(Load(count, contexts[0], sampled=True))
        return found

    def prompts(self, load: Load, random: Random) -> list[list[int]]:
        """Random words, so that no KV is shared. They end far apart in the cycle."""
        first, gap = random.randrange(len(self.cycle)), len(self.cycle) // load.streams
        ends = (self.cycle[first - stream * gap] for stream in range(load.streams))
        return [[*random.choices(self.cycle, k=load.context - 1), end] for end in ends]

    def count_wrong(self, prompt: Sequence[int], output: Sequence[int]) -> int:
        """How many tokens of an output are not the target's choice after the one before."""
        pairs = zip([prompt[-1], *output], output, strict=False)
        return sum(self.target_next.get(before) != token for before, token in pairs)


PLANS = {
    "cuda": Plan(
        "the shapes of Llama-3.1-8B and Llama-3.2-1B",
        target=Shape(128_256, 4096, 14_336, layers=32, heads=32, kv_heads=8, rope_factor=8.0),
        draft=Shape(128_256, 2048, 8192, layers=16, heads=32, kv_heads=8, rope_factor=32.0),
        streams=(1, 16, 64),
        short_context=128,
        long_context=2048,
        tokens=256,
        least_s=1.5,
    ),
    "cpu": Plan(
        "tiny shapes, as a smoke test",
        target=Shape(4096, 256, 512, layers=4, heads=4, kv_heads=2, rope_factor=8.0),
        draft=Shape(4096, 128, 128, layers=1, heads=2, kv_heads=1, rope_factor=32.0),
        streams=(1, 4),
        short_context=16,
        long_context=64,
        tokens=48,
        least_s=0.0,
    ),
}
