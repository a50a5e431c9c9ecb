"""The members that a request to generate has in every API."""
# ruff: noqa: RUF012 (pydantic copies these defaults)

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sdcp.api.http.body import Body, Items
from sdcp.api.numbers import WHOLE, Integer, TokenIds, whole
from sdcp.frontend.params import FallbackFloat, Params
from sdcp.frontend.request import Json
from sdcp.protocol.codes import M_LIMIT, Action, Rule
from sdcp.router.request import Speculation

_PARAMS = {field.name for field in fields(Params)}  # a member of such a name sets that field
_RULES = {rule.name.lower(): rule for rule in Rule}


def listed(value: object) -> object:
    """Lets one string stand for a list of strings."""
    return [value] if isinstance(value, str) else value


def _priority(value: object) -> int:
    """Ignores any value but an integer, as the first release ignored them all."""
    number = whole(value)
    return min(max(number, -(2**63)), 2**63 - 1) if type(number) is int else 0


def _prediction(value: object) -> object:
    """The text of a prediction. Anything else in it is ignored, as the first release did."""
    content = value.get("content") if isinstance(value, dict) else value
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))


def _rule_number(value: object) -> object:
    if isinstance(value, str) and value not in _RULES:
        raise ValueError(f"must be a rule's number or one of {', '.join(_RULES)}")
    return _RULES[value].value if isinstance(value, str) else whole(value)


class Control(Body):
    """The `sdcp` member of a request: how to speculate, and what to report."""

    drafters: Annotated[Items[str] | None, BeforeValidator(listed), Field(max_length=64)] = None
    rule: Annotated[int | None, BeforeValidator(_rule_number)] = None
    m_max: Annotated[int | None, Field(ge=1, le=M_LIMIT), WHOLE] = None
    ladder: Annotated[
        Items[Literal["reduce", "switch", "self_decode", "fail"]] | None,
        Field(min_length=1, max_length=64),
    ] = None
    tokens: bool = False  # report each token's id, text and origin
    resumable: bool = False

    def speculation(self) -> Speculation:
        return Speculation(
            None if self.drafters is None else tuple(d for d in self.drafters if d != "none"),
            self.rule,
            self.m_max,
            None if self.ladder is None else tuple(Action[step.upper()] for step in self.ladder),
        )


_Prediction = Annotated[str, BeforeValidator(_prediction, json_schema_input_type=dict[str, Any])]


class SharedBody(Body):
    """Sampling and speculation, under the names that they have in a chat completion."""

    model: str = ""
    temperature: float = FallbackFloat(1)
    top_p: float | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Integer = 0
    bad_words: Items[str] = []
    allowed_token_ids: TokenIds | None = None
    seed: Integer | None = None
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    priority: Annotated[int, BeforeValidator(_priority)] = 0
    cache_salt: str = ""
    prediction: _Prediction = ""
    stream: bool = False
    sdcp: Control = Control()

    def params(self, **derived: Any) -> Params:
        """The parameters from the members, a subclass's too, and those `derived` from others."""
        values = {name: value for name, value in self if name in _PARAMS and value is not None}
        values["speculation"] = self.sdcp.speculation()
        return Params(**values | derived)


def with_effort(variables: Json, effort: str | None) -> Json:
    """A template's variables. Many know only a switch, which an effort sets too, as in vLLM."""
    if effort is None:
        return variables
    return {"enable_thinking": effort != "none", **variables, "reasoning_effort": effort}
