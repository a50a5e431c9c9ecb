"""Takes the sampling defaults from a model's own files, and says which are applied."""

import logging
from collections.abc import Mapping
from typing import Any

from sdcp.errors import ModelError
from sdcp.frontend.params import BadParameter, Params
from sdcp.models import Checkpoint

log = logging.getLogger(__name__)

# Each has the value with which it changes nothing. These are fields of `Params` too.
_APPLIED = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_NOT_APPLIED: dict[str, object] = {
    **dict.fromkeys(("typical_p", "num_beams", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("max_new_tokens", "top_h", "bad_words_ids", "sequence_bias"), None),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("mirostat", "xtc_probability"), 0),  # llama.cpp's, as are the next
    "penalty_last_n": -1,
    "sequence": None,
}


def defaults_of(checkpoint: Checkpoint) -> dict[str, float | int]:
    """The values that the model states, by field of `Params`. Raises ModelError for a bad one.

    `do_sample` false is greedy, as in transformers. Where it is absent the values apply, as in
    vLLM, though transformers would ignore them.
    """
    stated = checkpoint.generation_config
    found = {name: stated[name] for name in _APPLIED if stated.get(name) is not None}
    if isinstance(top_k := found.get("top_k"), float) and top_k.is_integer():
        found["top_k"] = int(top_k)
    samples, what = stated.get("do_sample"), f"the generation config of {checkpoint.folder}"
    if not isinstance(samples, bool | None):
        raise ModelError(f"{what} is bad: do_sample must be true or false")
    if samples is False:
        found["temperature"] = 0.0
    try:
        Params(**found)
    except BadParameter as error:
        given = _listed({error.param: found[error.param]})
        raise ModelError(f"{what} is bad: it has {given}, which {error.complaint}") from None
    return found


def announce(name: str, checkpoint: Checkpoint, applied: bool) -> None:
    """Logs the model's defaults that would change its output, and whether they are applied."""
    try:
        usable = _effective(defaults_of(checkpoint), _APPLIED)
    except ModelError as error:
        log.warning("not applying the sampling defaults of %s: %s", name, error)
        return
    if usable and applied:
        log.info("applying the sampling defaults of %s: %s", name, usable)
    elif usable:
        how = "--generation-config auto applies them"
        log.info("not applying the sampling defaults of %s: %s; %s", name, usable, how)
    if others := _effective(checkpoint.generation_config, _NOT_APPLIED):
        log.info("cannot apply these generation settings of %s: %s", name, others)


def _effective(values: Mapping[str, Any], neutral: Mapping[str, object]) -> str:
    known = {name: values.get(name) for name in neutral}
    return _listed({n: v for n, v in known.items() if v not in (None, [], neutral[n])})


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r:.40}" for name, value in values.items())
