"""Sampling parameters in the units that users know, and their form in a session's contract."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from sdcp.grammar.precheck import check_grammar
from sdcp.grammar.schemas import MAX_GRAMMAR_CHARS, BadGrammar, json_part
from sdcp.protocol.codes import Rule
from sdcp.protocol.contract import MAX_BAD_WORD_TOKENS, MAX_TOP_LOGPROBS
from sdcp.protocol.messages import Options, Sampling
from sdcp.router.request import BadRequest, Speculation

_MAX_TEMPERATURE = 100
_MAX_STOPS = 64
_MAX_STOP_CHARS = 1024
_MAX_STOP_TOKENS = 1024
_MAX_REPETITION_PENALTY = 100
_MAX_BAD_WORDS = 1024
_MAX_BAD_WORD_CHARS = 256
_MAX_ALLOWED_TOKENS = 1 << 18
_MAX_SALT_CHARS = 1024
_MAX_TOKEN = 2**32 - 1
_SCHEMA_MEMBERS = {"name", "description", "strict", "schema"}


class BadParameter(BadRequest):
    """A parameter has a value that cannot be served. The message begins with its name."""

    def __init__(self, param: str, complaint: str) -> None:
        super().__init__(f"{param} {complaint}")
        self.param, self.complaint = param, complaint


@contextmanager
def naming_constraint(name: str) -> Iterator[None]:
    """Gives errors about a grammar or a response format the name under which a client sent it."""
    try:
        yield
    except BadParameter as error:
        if name and error.param in ("grammar", "response_format"):
            raise BadParameter(name, error.complaint) from None
        raise


class Fallback:
    """Marks a number that the caller did not give, and that a model's default may replace."""


class FallbackFloat(float, Fallback):
    """A real number that the caller did not give."""


class FallbackInt(int, Fallback):
    """An integer that the caller did not give."""


_ZERO, _ONE, _NO_TOP_K = FallbackFloat(0), FallbackFloat(1), FallbackInt(0)


@dataclass(frozen=True, kw_only=True)
class Params:
    """How to generate, like vLLM's `SamplingParams`.

    Real numbers are rounded to thousandths, and `min_p` to millionths.
    """

    max_tokens: int | None = None  # cut to what the context holds; None fills it; 0 only scores
    temperature: float = _ZERO
    top_p: float = _ONE
    top_k: int = _NO_TOP_K  # 0 and -1 turn it off
    seed: int | None = None  # -1 means none, as in vLLM and llama.cpp
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False  # leaves out the model's own stop tokens
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report beside each token
    response_format: Mapping[str, Any] | None = None  # see `schema_of`
    grammar: str | None = None  # in llguidance's Lark syntax
    speculation: Speculation = field(default_factory=Speculation)
    priority: int = 0  # the lower goes first, as in vLLM
    min_p: float = _ZERO
    repetition_penalty: float = _ONE  # counts the prompt and the output
    min_tokens: int = 0  # holds off stop tokens and stop strings
    bad_words: Sequence[str | Sequence[int]] = ()  # each is text, or the tokens of a word
    allowed_token_ids: Sequence[int] | None = None
    prediction: str | Sequence[int] = ""  # text or tokens that the output is likely to repeat
    cache_salt: str = ""  # only requests with the same one share a prompt's KV
    prompt_logprobs: int | None = None  # as `logprobs`, for each prompt token after the first
    include_stop_str_in_output: bool = False  # and the text of a stop token

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 0)
        _check_number("temperature", self.temperature, 0, _MAX_TEMPERATURE)
        _check_number("top_p", self.top_p, 0, 1)
        check_integer("top_k", self.top_k, -1)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        check_integer("priority", self.priority, -(2**63), 2**63 - 1)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stops) > _MAX_STOPS:
            raise BadParameter("stop", f"may list at most {_MAX_STOPS} strings")
        if not all(isinstance(stop, str) and len(stop) <= _MAX_STOP_CHARS for stop in stops):
            raise BadParameter("stop", f"must be strings of at most {_MAX_STOP_CHARS} characters")
        if len(self.stop_token_ids) > _MAX_STOP_TOKENS:
            raise BadParameter("stop_token_ids", f"may list at most {_MAX_STOP_TOKENS} tokens")
        for token in self.stop_token_ids:
            check_integer("stop_token_ids", token, 0, _MAX_TOKEN)
        _check_number("presence_penalty", self.presence_penalty, -2, 2)
        _check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        for token, bias in self.logit_bias.items():
            check_integer("logit_bias", token, 0, _MAX_TOKEN)
            _check_number("logit_bias", bias, -100, 100)
        _check_number("min_p", self.min_p, 0, 1)
        _check_number("repetition_penalty", self.repetition_penalty, 0.001, _MAX_REPETITION_PENALTY)
        check_integer("min_tokens", self.min_tokens, 0, _MAX_TOKEN)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise BadParameter("min_tokens", f"may be at most max_tokens, {self.max_tokens}")
        _check_bad_words(self.bad_words)
        if self.allowed_token_ids is not None:
            _check_token_list("allowed_token_ids", self.allowed_token_ids, _MAX_ALLOWED_TOKENS)
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
        if self.prompt_logprobs is not None:
            check_integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_TOP_LOGPROBS)
        _check_prediction(self.prediction)
        check_text("cache_salt", self.cache_salt, _MAX_SALT_CHARS)
        if self.constraint is not None and self.ignore_eos and not self.stop_token_ids:
            raise BadParameter("ignore_eos", "leaves constrained output no token to end with")

    @cached_property
    def constraint(self) -> str | None:
        """The grammar that the output follows, whichever field asks for it."""
        try:
            asked = schema_of(self.response_format)
            rule = asked and json_part(*asked)
        except BadGrammar as error:
            raise BadParameter("response_format", str(error)) from None
        if self.grammar is None:
            return rule and f"start: {rule}"
        if rule is not None:
            raise BadParameter("response_format", "cannot be combined with another grammar")
        check_text("grammar", self.grammar, MAX_GRAMMAR_CHARS)
        return self.grammar

    def vet(self, grammar_param: str = "grammar") -> None:
        """Checks that the constraint compiles within the limits. Blocks; raises BadParameter."""
        if self.constraint is None:
            return
        try:
            check_grammar(self.constraint)
        except BadGrammar as error:
            param = "response_format" if self.grammar is None else grammar_param
            raise BadParameter(param, str(error)) from None

    def with_profile(self, temperature: float, top_p: float, top_k: int) -> Self:
        """A copy with other sampling settings, made without reading a schema again."""
        return replace(
            self,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            response_format=None,
            grammar=self.constraint,
        )

    def sampling(self, choice: int = 0) -> Sampling:
        """The contract's sampling profile. A temperature or top_p that rounds to 0 is greedy."""
        sampling: Sampling = {"temperature_milli": _milli(self.temperature)}
        if _milli(self.top_p) < 1000:
            sampling["top_p_milli"] = _milli(self.top_p)
        if 0 < self.top_k <= _MAX_TOKEN:
            sampling["top_k"] = self.top_k
        if self.seed not in (None, -1):
            sampling["seed"] = _derive_seed(self.seed % 2**64, choice)
        return sampling

    @cached_property
    def _bias(self) -> tuple[list[int], list[int]]:
        """The tokens and their biases, in lists that all of a request's choices share."""
        tokens = sorted(self.logit_bias)
        return tokens, [_milli(self.logit_bias[token]) for token in tokens]

    @cached_property
    def _bans(self) -> Options:
        """The options that rule tokens out, in lists that all of a request's choices share."""
        bans: Options = {}
        if words := [list(word) for word in self.bad_words if not isinstance(word, str)]:
            bans["bad_words"] = words
        if len(words) < len(self.bad_words):
            raise BadParameter("bad_words", "has text that no model has tokenized yet")
        if self.allowed_token_ids is not None:
            bans["allowed_tokens"] = sorted(set(self.allowed_token_ids))
        return bans

    def options(self) -> Options:
        """The options that need the protocol's extensions. Neutral values are left out."""
        options = self._bans.copy()
        # Without another rule, a request that starts greedy stays so.
        greedy = not _milli(self.temperature) and self.speculation.rule in (None, Rule.GREEDY)
        if (min_p := round(self.min_p * 1_000_000)) and not greedy:
            options["min_p_micro"] = min_p
        if (repetition := _milli(self.repetition_penalty)) != 1000:
            options["repetition_milli"] = repetition
        if self.min_tokens and (self.stop_token_ids or not self.ignore_eos):
            options["min_tokens"] = self.min_tokens
        if presence := _milli(self.presence_penalty):
            options["presence_milli"] = presence
        if frequency := _milli(self.frequency_penalty):
            options["frequency_milli"] = frequency
        if self.logit_bias:
            options["bias_tokens"], options["bias_milli"] = self._bias
        if self.logprobs is not None:
            options["logprobs"] = self.logprobs
        if self.prompt_logprobs is not None:
            options["prompt_logprobs"] = self.prompt_logprobs
        if self.constraint is not None:
            options["grammar"] = self.constraint
        return options


def schema_of(response_format: object) -> tuple[object, bool] | None:
    """A `response_format`'s schema, and whether it is strict. None for text. Raises BadGrammar."""
    if response_format is None:
        return None
    if not isinstance(response_format, Mapping):
        raise BadGrammar("must be an object with a type")
    given = {key: value for key, value in response_format.items() if value is not None}
    kind = given.pop("type", None)
    if kind not in ("text", "json_object", "json_schema"):
        raise BadGrammar("needs a type of text, json_object or json_schema")
    schema: object = {"type": "object"}
    strict = False
    if kind == "json_schema":
        wrapper = given.pop("json_schema", None)
        if not isinstance(wrapper, Mapping) or "schema" not in wrapper:
            raise BadGrammar("of type json_schema needs json_schema.schema")
        given |= {f"json_schema.{key}": None for key in wrapper if key not in _SCHEMA_MEMBERS}
        schema, strict = wrapper["schema"], bool(wrapper.get("strict"))
    if given:
        raise BadGrammar(f"of type {kind} has no member {next(iter(given))}")
    return None if kind == "text" else (schema, strict)


def check_integer(name: str, value: object, least: int, most: int | None = None) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise BadParameter(name, f"needs an integer, not a {type(value).__name__}")
    if value < least or (most is not None and value > most):
        span = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise BadParameter(name, f"needs an integer {span}, not {value}")


def check_text(name: str, value: object, most: int) -> None:
    if not isinstance(value, str) or len(value) > most:
        raise BadParameter(name, f"must be text of at most {most} characters")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadParameter(name, "is not valid Unicode: it has a lone surrogate") from None


def _check_prediction(value: object) -> None:
    if isinstance(value, str):
        return
    if isinstance(value, bytes) or not isinstance(value, Sequence) or {*map(type, value)} - {int}:
        raise BadParameter("prediction", "needs text, or a list of token ids")
    for token in (min(value, default=0), max(value, default=0)):
        check_integer("prediction", token, 0, _MAX_TOKEN)


def _check_token_list(name: str, tokens: object, most: int) -> None:
    if not isinstance(tokens, Sequence) or not 1 <= len(tokens) <= most:
        raise BadParameter(name, f"needs a list of 1 to {most} token ids")
    for token in tokens:
        check_integer(name, token, 0, _MAX_TOKEN)


def _check_bad_words(words: object) -> None:
    if isinstance(words, str) or not isinstance(words, Sequence):
        raise BadParameter("bad_words", f"needs a list, not a {type(words).__name__}")
    texts = tokens = 0
    for word in words:
        if isinstance(word, str):
            if not 1 <= len(word) <= _MAX_BAD_WORD_CHARS:
                complaint = f"must be strings of 1 to {_MAX_BAD_WORD_CHARS} characters"
                raise BadParameter("bad_words", complaint)
            texts += 1
        else:
            _check_token_list("bad_words", word, MAX_BAD_WORD_TOKENS)
            tokens += len(word)
        if texts > _MAX_BAD_WORDS:
            raise BadParameter("bad_words", f"may list at most {_MAX_BAD_WORDS} strings")
        if tokens > MAX_BAD_WORD_TOKENS:
            raise BadParameter("bad_words", f"may make at most {MAX_BAD_WORD_TOKENS} tokens in all")


def _check_number(name: str, value: object, least: float, most: float) -> None:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise BadParameter(name, f"needs a number, not a {type(value).__name__}")
    if not least <= value <= most:  # false for NaN too
        raise BadParameter(name, f"needs a number from {least} to {most}, not {value}")


def _milli(value: float) -> int:
    return round(value * 1000)


def _derive_seed(seed: int, choice: int) -> int:
    """A choice's seed. Hashed, as with seed + choice a sweep of seeds would repeat choices."""
    if choice == 0:
        return seed
    return int.from_bytes(hashlib.sha256(seed.to_bytes(8) + choice.to_bytes(8)).digest()[:8])
