"""Checks and reads a contract: the models, sampling and limits that a session fixes (4.1)."""

from collections.abc import Collection, Sequence
from itertools import chain

from sdcp._native.sampling import Profile
from sdcp.protocol.codes import Feature, Rule
from sdcp.protocol.messages import Contract, Options, Sampling
from sdcp.protocol.problems import Kind, Problem

MAX_TOP_LOGPROBS = 20
MAX_BAD_WORD_TOKENS = 1 << 14  # of all words together
_MAX_MARKER_CHARS = 256
# Deployed peers advertise all of these with one feature, so this list never grows.
_BASE_OPTIONS = ("presence_milli", "frequency_milli", "bias_tokens", "bias_milli", "logprobs")
NO_TOKEN_LEFT = "forbids every token that could continue the output"  # after a parameter's name
# What users call the options, where that is not the key.
OPTION_NAMES = {
    "presence_milli": "presence_penalty",
    "frequency_milli": "frequency_penalty",
    "repetition_milli": "repetition_penalty",
    "min_p_micro": "min_p",
    "bias_tokens": "logit_bias",
    "bias_milli": "logit_bias",
    "allowed_tokens": "allowed_token_ids",
    "grammar": "a schema or grammar",
    "thinking": "a thinking budget",
}


def rules_on_offer(extensions: bool) -> tuple[Rule, ...]:
    return tuple(Rule) if extensions else (Rule.GREEDY, Rule.SPECULATIVE)


def feature_for(option: str) -> str:
    """What a peer lists in `x_features` if it honours this key of `x_options`."""
    return Feature.OPTIONS if option in _BASE_OPTIONS else option


def check_contract(contract: Contract, tokenizer: bytes, rules: Collection[int]) -> None:
    """Raises Problem for a contract that this drafter or verifier cannot serve."""
    if contract["tokenizer"] != tokenizer:
        raise Problem(Kind.BAD_CONTRACT, "the contract names another tokenizer")
    if contract["rule"] not in rules:
        raise Problem(Kind.BAD_CONTRACT, f"acceptance rule {contract['rule']} is not supported")
    if contract["m_max"] == 0:
        raise Problem(Kind.BAD_CONTRACT, "m_max is 0, which leaves no legal m_cap")
    if contract["rule"] == Rule.COUPLED and "seed" not in contract.get("sampling", {}):
        raise Problem(Kind.BAD_CONTRACT, "rule 192 needs a seed in the contract")


def check_tokens(tokens: Sequence[int], vocab: int, what: str, kind: Kind) -> None:
    if tokens and max(tokens) >= vocab:
        raise Problem(kind, f"{what} holds token {max(tokens)}, but ids end at {vocab - 1}")


def check_options(options: Options, vocab: int) -> None:
    tokens = options.get("bias_tokens", [])
    check_tokens(tokens, vocab, "bias_tokens", Kind.BAD_CONTRACT)
    if len(tokens) != len(options.get("bias_milli", [])):
        raise Problem(Kind.BAD_CONTRACT, "bias_tokens and bias_milli differ in length")
    check_tokens(options.get("allowed_tokens", []), vocab, "allowed_token_ids", Kind.BAD_CONTRACT)
    words = options.get("bad_words", [])
    if sum(map(len, words)) > MAX_BAD_WORD_TOKENS:
        raise Problem(Kind.BAD_CONTRACT, f"bad_words has over {MAX_BAD_WORD_TOKENS} tokens")
    check_tokens([*chain.from_iterable(words)], vocab, "bad_words", Kind.BAD_CONTRACT)
    if (thinking := options.get("thinking")) is not None:
        check_tokens(thinking["start"] + thinking["end"], vocab, "thinking", Kind.BAD_CONTRACT)
        if not all(0 < len(thinking[key]) <= _MAX_MARKER_CHARS for key in ("open", "close")):
            reason = f"a marker of thinking needs 1 to {_MAX_MARKER_CHARS} characters"
            raise Problem(Kind.BAD_CONTRACT, reason)
    for name, top in (
        ("logprobs", options.get("logprobs", 0)),
        ("prompt_logprobs", options.get("prompt_logprobs", 0)),
    ):
        if not 0 <= top <= MAX_TOP_LOGPROBS:
            raise Problem(Kind.BAD_CONTRACT, f"{name} must be from 0 to {MAX_TOP_LOGPROBS}")


def is_complete(contract: Contract, output: Sequence[int]) -> bool:
    return len(output) >= contract["max_new"] or (bool(output) and output[-1] in contract["stop"])


def first_cap(contract: Contract, m_init: int) -> int:
    return max(1, min(m_init, contract["m_max"]))


def profile_of(sampling: Sampling, min_p_micro: int = 0) -> Profile:
    return Profile(
        sampling.get("temperature_milli", 1000),
        sampling.get("top_k", 0),
        sampling.get("top_p_milli", 1000),
        min_p_micro,
    )
