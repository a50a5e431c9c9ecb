"""Schemas as frameworks emit them: what is enforced, what is dropped and what is refused."""

import decimal
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from sdcp.grammar import relax
from sdcp.grammar.precheck import check_grammar
from sdcp.grammar.relax import Budget, enforceable
from sdcp.grammar.schemas import BadGrammar, json_part
from tests.support.json_toy import VOCAB
from tests.support.schema_grammar import SchemaGrammar, validator_of
from tests.support.schemas import DIGIT, FLAG, SCHEMAS, array, closed

TEXT = {"type": "string"}
OBJECT = {"type": "object"}
UUID4 = "123e4567-e89b-42d3-a456-426614174000"


def check(schema, strict, good, bad):
    """Tries values of a property, beside another that must keep its type and bounds."""
    grammar = SchemaGrammar(enforceable(closed(n=DIGIT, v=schema), strict))
    assert [value for value in good if not grammar.allows({"n": 1, "v": value})] == []
    assert [value for value in bad if grammar.allows({"n": 1, "v": value})] == []
    assert not grammar.allows({"n": 10, "v": good[0]})


# Each has a schema, values that it allows, and values that stay forbidden.
HARMLESS = {
    "record": (
        {**OBJECT, "propertyNames": TEXT, "additionalProperties": DIGIT},
        [{"a": 1}],
        [{"a": "b"}],
    ),
    "Zod's optional": ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1, None]),
    "never": (closed([], a={"not": {}}), [{}], [{"a": 1}]),
    "not another type": ({**TEXT, "not": {"type": "null"}}, ["a"], [None]),
    "not never": ({**TEXT, "not": {"not": {}}}, ["a"], [1]),
    "path": ({**TEXT, "format": "path"}, ["/a b"], [1]),
    "binary": ({**TEXT, "format": "binary"}, ["a"], [1]),
    "int32": ({"type": "integer", "format": "int32"}, [-5], [0.5]),
    "uuid4": ({**TEXT, "format": "uuid4"}, [UUID4], [UUID4.replace("-42", "-12")]),
    "byte": ({**TEXT, "format": "byte"}, ["YQ=="], ["YQ="]),
    "a pattern's name": ({**TEXT, "format": "cuid2", "pattern": "^[a-z]+$"}, ["a"], ["A"]),
    "one unique item": ({**array(DIGIT, 0, 1), "uniqueItems": True}, [[1]], [[1, 2]]),
    "if alone": ({**DIGIT, "if": {"const": 1}}, [1, 2], [10]),
    "then alone": ({**DIGIT, "then": {"const": 1}}, [1, 2], [10]),
    "empty then": ({**DIGIT, "if": {"const": 1}, "then": {"title": "a"}}, [1, 2], [10]),
    "no dependencies": ({**OBJECT, "dependencies": {"a": [], "b": {}}}, [{"a": 1}], [1]),
    "met dependencies": (
        {**closed(a=FLAG), "dependentRequired": {"b": ["a"]}},
        [{"a": True}],
        [{}],
    ),
    "unevaluated": ({**OBJECT, "unevaluatedProperties": True}, [{"a": 1}], [1]),
    "none unevaluated": ({**closed(), "unevaluatedProperties": False}, [{}], [{"a": 1}]),
    "contains none": ({**array(DIGIT), "contains": FLAG, "minContains": 0}, [[1]], [[True]]),
    "another type's": ({**DIGIT, "uniqueItems": True, "pattern": "(?=a)"}, [1], [10]),
    "the parent's type": ({**TEXT, "anyOf": [{"contains": FLAG, "maxLength": 1}]}, ["a"], ["ab"]),
    "unused definitions": ({**FLAG, "$defs": {"a": {"not": DIGIT}}}, [True], [1]),
    "no real limit": ({**TEXT, "maxLength": 2**63 - 1, "minLength": 1.0}, ["a"], [""]),
    "unset members": ({**OBJECT, "properties": [], "required": None}, [{}], [1]),
    "draft 4's bound": (
        {"type": "integer", "exclusiveMinimum": True, "allOf": [{"maximum": 5}], "minimum": 0},
        [1],
        [0, 6],
    ),
}

# These also have the keyword that `strict` names.
RELAXED = {
    "set": ("uniqueItems", {**array(DIGIT), "uniqueItems": True}, [[1, 2]], [["a"]]),
    "look-ahead": (
        "pattern",
        {**TEXT, "format": "email", "pattern": r"^(?!\.)(?!.*[()]\.\.)[a-z.]+@[a-z]+\.com$"},
        ["a.b@c.com"],
        ["a@c.org", "a"],
    ),
    "repeated look-ahead": ("pattern", {**TEXT, "pattern": r"^a(?=b)?\b.$"}, ["a-"], ["-"]),
    "back-reference": ("pattern", {**TEXT, "pattern": r"(a)\1", "maxLength": 2}, ["aa"], ["aaa"]),
    "unknown format": ("format", {**TEXT, "format": "colour"}, ["red"], [1]),
    "standard format": ("format", {**TEXT, "format": "iri", "pattern": "^a"}, ["a:b"], ["b:a"]),
    "a local time": ("format", {**TEXT, "format": "time", "pattern": r"^\d\d$"}, ["12"], ["a"]),
    "oneOf": ("oneOf", {"oneOf": [DIGIT, {"type": "number"}]}, [0.5], ["a"]),
    "oneOf and anyOf": (
        "oneOf",
        {"anyOf": [DIGIT, TEXT], "oneOf": [{"type": "integer"}, {"type": "number", "minimum": 5}]},
        [1],
        ["a", 10],
    ),
    "not": ("not", {**DIGIT, "not": {"const": 3}}, [1], [10]),
    "if": ("if", {**DIGIT, "if": {"minimum": 5}, "then": {"const": 7}}, [1, 7], [10]),
    "listed keys": (
        "propertyNames",
        {**OBJECT, "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": DIGIT},
        [{"b": 1}],
        [{"c": 1}, {"a": "b"}],
    ),
    "patterned keys": (
        "propertyNames",
        {**OBJECT, "propertyNames": {"pattern": "^[0-9]+$"}, "additionalProperties": DIGIT},
        [{"12": 1}],
        [{"a": 1}, {"1": "b"}],
    ),
    "overlapping patterns": (
        "patternProperties",
        {**closed(id=DIGIT), "patternProperties": {"a": FLAG, "b": FLAG}},
        [{"id": 1, "ab": True}],
        [{"id": "a"}],
    ),
    "unevaluated": (
        "unevaluatedProperties",
        {**OBJECT, "properties": {"a": FLAG}, "unevaluatedProperties": False},
        [{"a": True}],
        [{"b": 1}],
    ),
    "unevaluated after a tuple": (
        "unevaluatedItems",
        {"type": "array", "items": [FLAG], "unevaluatedItems": False},
        [[True]],
        [[True, 1]],
    ),
    "key count": (
        "maxProperties",
        {**closed([], a=FLAG, b=FLAG, c=FLAG), "maxProperties": 2},
        [{"a": True}],
        [{"a": 1}],
    ),
    "another document": ("$ref", {**TEXT, "$ref": "other.json#/a"}, ["a"], [1]),
    "a loop of references": ("$ref", {**TEXT, "$ref": "#/properties/v"}, ["a"], [1]),
    "a large number": ("enum", {"type": "integer", "enum": [2**60]}, [2**60], ["a"]),
    "a contradiction": ("maximum", {**DIGIT, "minimum": 10}, [10], ["a"]),
    "draft 3's required": (
        "required",
        {**OBJECT, "properties": {"a": {**FLAG, "required": True}, "b": {"required": True}}},
        [{"a": True, "b": 1}],
        [{"b": 1}],
    ),
    "too much for the lexer": (
        "pattern",
        {**TEXT, "minLength": 1, "maxLength": 5000, "pattern": r"^(?:\S+\s+){0,99}\S+$"},
        ["a b"],
        [""],
    ),
    "too much forced text": ("minItems", array({"type": "null"}, 10**8, 10**9), [[None]], [[1]]),
}


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("strict", [False, True])
def test_a_keyword_that_forbids_nothing_never_refuses(name, strict):
    schema, good, bad = HARMLESS[name]
    check(schema, strict, good, bad)


@pytest.mark.parametrize("name", RELAXED)
def test_what_cannot_be_enforced_is_dropped_alone_or_refused_by_name(name):
    keyword, schema, good, bad = RELAXED[name]
    check(schema, False, good, bad)
    with pytest.raises(BadGrammar, match=re.escape(f"{keyword} at #/properties/v")):
        enforceable(closed(n=DIGIT, v=schema), True)


def test_nullable_and_other_names_of_types_count_only_without_strict():
    check({**TEXT, "nullable": True}, False, ["a", None], [1])
    check({"enum": ["a"], "nullable": True}, False, ["a", None], ["b"])
    check({**TEXT, "nullable": True}, True, ["a"], [None])
    check({"type": ["STRING", "dict"]}, False, ["a", {}], [1])


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_that_can_be_enforced_loses_nothing_without_strict(name):
    for strict in (False, True):
        grammar = SchemaGrammar(enforceable(SCHEMAS[name], strict))
        for seed in range(3):
            validator_of(SCHEMAS[name]).validate(json.loads(grammar.sample(seed)))


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    parts: list[Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]]


LEAF = {"kind": "leaf"}
PYDANTIC = [  # a type, whether `strict` takes it, a valid value and an invalid one
    (Path, True, "/a", 1),
    (pydantic.UUID4, True, UUID4, "a"),
    (pydantic.SecretStr, True, "a", 1),
    (pydantic.HttpUrl, True, "https://a.example/b", "a b"),
    (pydantic.AnyUrl, True, "s3://a/b", ""),
    (bytes, True, "a", 1),
    (dict[int, bool], True, {"1": True}, {"1": 1}),
    (tuple[int, str], True, [1, "a"], [1, 1]),
    (Annotated[int, pydantic.Field(gt=0, multiple_of=5)], True, 10, 0),
    (Branch, True, {"kind": "branch", "parts": [LEAF]}, {"kind": "branch", "parts": [{}]}),
    (set[int], False, [1, 2], ["a"]),
    (decimal.Decimal, False, "-1.50", None),
    (dict[Literal["a", "b"], int], False, {"a": 1}, {"c": 1}),
    (pydantic.IPvAnyAddress, False, "::1", 1),
]


@pytest.mark.parametrize(("kind", "is_exact", "good", "bad"), PYDANTIC)
def test_pydantics_types(kind, is_exact, good, bad):
    schema = pydantic.create_model("Arguments", v=(kind, ...)).model_json_schema()
    for strict in {False, is_exact}:
        grammar = SchemaGrammar(enforceable(schema, strict))
        assert grammar.allows({"v": good})
        assert not grammar.allows({"v": bad})


@pytest.mark.parametrize("strict", [False, True])
def test_every_reference_leads_into_one_table_with_which_each_property_compiles(strict):
    references = {
        "a": "#/definitions/a~1b%20c",
        "b": "#/properties/own/anyOf/0",
        "c": "#anchor",
        "d": "inner.json",
        "e": "https://a.example/root.json#/components/schemas/d",
        "f": "#/$defs/d",
    }
    schema = {
        "$id": "https://a.example/root.json",
        **closed(
            [],
            **{name: {"$ref": reference} for name, reference in references.items()},
            own={"anyOf": [{"const": "b"}, {"$ref": "#"}]},
            never={**DIGIT, "minimum": 10},
        ),
        "definitions": {
            "a/b c": {"const": "a"},
            "c": {"$anchor": "anchor", "const": "c"},
            "inner": {"$id": "inner.json", "$ref": "#/$defs/d", "$defs": {"d": {"const": "d"}}},
        },
        "components": {"schemas": {"d": {"const": "e"}}},
        "$defs": {"d": {"const": "f"}},
    }
    result = enforceable(schema, strict)
    used = re.findall(r'"\$ref": "(.*?)"', json.dumps(result))
    assert {*used} == {f"#/$defs/{name}" for name in result["$defs"]}

    def grammar_of(name):
        return SchemaGrammar({**result["properties"][name], "$defs": result["$defs"]})

    for name in references:
        assert [value for value in references if grammar_of(name).allows(value)] == [name]
    assert grammar_of("own").allows({"own": {"a": "a"}})
    assert result["properties"]["never"] is False


def test_a_root_gets_the_properties_of_its_references_and_parts():
    base = {**OBJECT, "properties": {"a": DIGIT, "b": FLAG}, "required": ["a"]}
    more = {"properties": {"a": {"minimum": 5}, "c": TEXT}, "required": ["c"]}
    schema = {"$ref": "#/$defs/both", "$defs": {"base": base}}
    schema["$defs"]["both"] = {"allOf": [{"$ref": "#/$defs/base"}, more]}
    assert enforceable(schema, True) == {
        **OBJECT,
        "properties": {"a": {"allOf": [DIGIT, {"minimum": 5}]}, "b": FLAG, "c": TEXT},
        "required": ["a", "c"],
    }
    narrowed = enforceable({"allOf": [closed(a=DIGIT), base]}, True)
    assert narrowed["properties"]["b"] is False


def test_closed_parts_that_exclude_each_other_keep_their_properties_without_strict():
    grammar = SchemaGrammar(enforceable({"allOf": [closed(a=DIGIT), closed(b=FLAG)]}, False))
    assert grammar.allows({"a": 1, "b": True})
    assert not grammar.allows({"a": 1}) and not grammar.allows({"a": 1, "b": 1})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ([], "must be a JSON schema"),
        (closed(a=1), "needs a schema at #/properties/a"),
        ({"type": "strin"}, "Invalid type: strin, at #"),
        ({"const": "a" * 140_000}, "over 131072 characters"),
        ({"anyOf": [True] * 10_000}, "over 10000 subschemas"),
        ({"const": float("nan")}, "is not JSON"),
        (json.loads('{"items":' * 33 + "{}" + "}" * 33), "nested over 32 deep"),
    ],
)
def test_what_is_no_schema_or_too_large_is_refused_without_strict_too(schema, cause):
    with pytest.raises(BadGrammar, match=re.escape(cause)):
        enforceable(schema, False)


@pytest.mark.parametrize("count", [500, 1000])
def test_an_object_with_hundreds_of_optional_properties_is_generated(
    grammar_tokenizer, tokenizer, count
):
    schema = {**OBJECT, "properties": {f"p{i}": DIGIT for i in range(count)}}
    output = tokenizer.encode(json.dumps({"p0": 1, "p1": 2, f"p{count - 1}": 3}), special=False)
    grammar = f"start: {json_part(enforceable(schema, True))}"
    constraint = grammar_tokenizer.constrain(grammar, [0], VOCAB)
    for end, token in enumerate([*output, 0]):
        assert constraint.allowed(output[:end], ())[token]


def test_a_pattern_that_counts_words_beside_a_length_is_generated():
    schema = {**TEXT, "minLength": 1, "maxLength": 500, "pattern": r"^(?:\S+\s+){0,49}\S+$"}
    check(schema, True, ["a b " * 20 + "c"], ["a " * 50 + "b"])


@pytest.mark.full
def test_the_precheck_finds_a_grammar_with_more_rules_than_llguidance_can_number():
    parts = (closed([], **{f"p{i}_{j}": FLAG for j in range(40)}) for i in range(25))
    schema = {"anyOf": [{**part, "minProperties": 1} for part in parts]}
    with pytest.raises(
        BadGrammar, match=r"too many rules|over 1 s"
    ):  # the second on a slow machine
        check_grammar(f"start: {json_part(schema)}")


def test_answers_are_remembered_within_a_bound_and_are_not_shared(monkeypatch):
    monkeypatch.setattr(relax, "_cache", relax._Cache())
    monkeypatch.setattr(relax, "_CACHE_CHARS", 4000)

    def is_tried(schema):
        result = enforceable(schema, False, budget := Budget())
        assert result == schema and [*result["properties"]] == [*schema["properties"]]
        result.clear()
        return budget.spent_s > 0

    first = closed(["a"], a=FLAG, b=FLAG)
    assert is_tried(first) and not is_tried(first)
    assert is_tried(closed(["a"], b=FLAG, a=FLAG))
    assert all(is_tried(closed(**{f"p{i}": FLAG})) for i in range(20))
    assert is_tried(first)


def test_a_request_whose_trials_take_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(relax, "_REQUEST_CPU_S", 0)
    enforceable({"const": "the first of a request"}, False, budget := Budget())
    with pytest.raises(BadGrammar, match="schemas before it take over 0 s"):
        enforceable({"const": "the second"}, False, budget)
    assert enforceable({"const": "the second"}, False) == {"const": "the second"}


def test_trials_that_run_out_of_time_give_a_schema_that_compiles_or_the_cause(monkeypatch):
    monkeypatch.setattr(relax, "_STAGE_CPU_S", -1)
    schema = closed(late={**TEXT, "pattern": r"(b)\1"})
    assert SchemaGrammar(enforceable(schema, False)).allows({"late": "bb"})
    with pytest.raises(BadGrammar, match="backreferences"):
        enforceable(schema, True)


@pytest.mark.full
def test_a_pattern_that_kills_the_checker_costs_only_itself():
    check({**TEXT, "minLength": 1, "pattern": "^(((a{1000}){1000}){1000}){9}$"}, False, ["b"], [""])


@pytest.mark.full
def test_the_benchmark_fails_if_an_invalid_instance_passes(tmp_path):
    def run(data):
        case = {"schema": DIGIT, "tests": [{"valid": False, "data": data}]}
        (tmp_path / "a.json").write_text(json.dumps(case), encoding="utf-8-sig")
        command = [sys.executable, "-m", "bench.schemas", tmp_path]
        return subprocess.run(command, capture_output=True, text=True)

    assert run(10).returncode == 0
    assert (failed := run(1)).returncode == 1 and "invalid passed" in failed.stderr


def test_an_unknown_type_inside_a_schema_costs_only_itself_without_strict():
    schema = closed(a={"type": "date"}, b=FLAG)
    check(schema, False, [{"a": "today", "b": True}], [{"a": "today", "b": 1}])
    with pytest.raises(BadGrammar, match="Invalid type: date, at #/properties/a"):
        enforceable(schema, True)


@pytest.mark.parametrize("names", [{"pattern": ".*"}, {"enum": ["a", "z"]}])
def test_names_that_every_key_has_are_no_reason_to_refuse(names):
    check(closed(a=FLAG) | {"propertyNames": names}, True, [{"a": True}], [{"a": 1}])
