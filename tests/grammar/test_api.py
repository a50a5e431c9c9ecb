"""`response_format` through the official client."""

import asyncio
import json
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel

from sdcp.frontend.completion import ServedModel
from sdcp.frontend.params import BadParameter, Params
from sdcp.grammar import precheck
from tests.api.serving import Cluster, cluster_of, serve
from tests.support.json_toy import scorer
from tests.support.rig import Rig
from tests.support.schemas import DIGIT, FLAG, SCHEMAS, array, as_format, closed

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
async def api(tmp_path, json_card, tokenizer, grammar_tokenizer):
    async with Rig(tmp_path, card=json_card) as rig:
        router = (await rig.router()).role
        verifier = await rig.verifier(scorer())
        await rig.drafter(scorer(noise=0.7))
        async with serve(Cluster(rig, router, verifier, ServedModel(rig.target, tokenizer))) as api:
            yield api


def chat(api, response_format, messages=HELLO, **request):
    create = api.client.chat.completions.create
    return create(model=api.model, messages=messages, response_format=response_format, **request)


@pytest.mark.full
async def test_fifty_schemas_give_valid_output_that_a_drafter_does_not_change(api):
    async def check(seed, name):
        schema, texts = SCHEMAS[name], []
        sampling = {"temperature": seed % 2, "seed": seed, "max_tokens": 2000}
        for drafters in (["none"], ["draft"]):
            own = {"sdcp": {"drafters": drafters, "tokens": True}}
            reply = await chat(api, as_format(schema), extra_body=own, **sampling)
            (choice,) = reply.choices
            assert choice.finish_reason == "stop", name
            texts.append(choice.message.content)
        assert texts[0] == texts[1], name
        jsonschema.validate(json.loads(texts[0]), schema, format_checker=jsonschema.FormatChecker())
        return reply.usage.completion_tokens_details.accepted_prediction_tokens

    accepted = await asyncio.gather(*(check(seed, name) for seed, name in enumerate(SCHEMAS)))
    assert len(accepted) == 50
    assert sum(map(bool, accepted)) >= 45


async def test_each_choice_of_a_streamed_text_completion_follows_the_schema(api):
    schema, texts = SCHEMAS["flat object"], ["", "", ""]
    asked = {"temperature": 1, "seed": 1, "n": 3, "max_tokens": 200, "ignore_eos": False}
    async for event in await api.create(
        "a", stream=True, response_format=as_format(schema), **asked
    ):
        texts[event.choices[0].index] += event.choices[0].text
    assert len(set(texts)) == 3
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


def nested(depth):
    return array(nested(depth - 1)) if depth else FLAG


def chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): FLAG}}


def strictly(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}}


REFUSED = [
    ({"type": "yaml"}, "needs a type of text, json_object or json_schema"),
    ({"type": "json_schema", "json_schema": {"name": "a"}}, "needs json_schema.schema"),
    ({"type": "json_object", "schema": FLAG}, "has no member schema"),
    (strictly([]), "must be a JSON schema"),
    (strictly({"type": "strin"}), "Invalid type: strin"),
    (strictly({"properties": {"a": 1}}), "needs a schema at #/properties/a"),
    (strictly(closed(a={**array(FLAG), "uniqueItems": True})), "uniqueItems at #/properties/a"),
    (strictly({"not": FLAG, "x-guidance": {"lenient": True}}), "uses not at #"),
    (strictly({"dependentRequired": {"a": ["b"]}}), "uses dependentRequired"),
    (strictly({"type": "object", "minProperties": 2}), "minProperties"),
    (strictly({"oneOf": [DIGIT, {"type": "number"}]}), "use anyOf"),
    (strictly({"type": "string", "format": "colour"}), "Unknown format: colour"),
    (strictly({"type": "string", "pattern": "(?=a)"}), "look-around"),
    (strictly({"$ref": "other.json"}), "other.json"),
    (strictly({"$ref": "#/hidden", "hidden": {"const": 2**53 + 1}}), "const at #/hidden"),
    (strictly({"const": 2**53 + 1}), "beyond 2^53"),
    (strictly({**DIGIT, "minimum": 10}), "Unsatisfiable"),
    (strictly({"$ref": "#"}), "no text can satisfy it"),
    (strictly(nested(33)), "nested over 32 deep"),
    (strictly({"const": "a" * 140_000}), "over 131072 characters"),
    (strictly({"anyOf": [True] * 10_000}), "over 10000 subschemas"),
    (strictly(chain(3000)), "lead too deep"),  # this would overflow a role's stack
]


async def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(api):
    for response_format, cause in REFUSED:
        with pytest.raises(openai.BadRequestError) as refusal:
            await chat(api, response_format)
        assert refusal.value.param == "response_format"
        assert cause in refusal.value.body["message"]
    # This takes about as long as the router allows, so the cause depends on the machine.
    with pytest.raises(openai.BadRequestError, match=r"over 1 s to compile|too many expressions"):
        await chat(api, strictly({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}))
    with pytest.raises(openai.BadRequestError, match="ignore_eos leaves"):
        await chat(api, {"type": "json_object"}, extra_body={"ignore_eos": True})
    assert (await chat(api, strictly({"const": 1}))).choices[0].message.content == "1"


def test_a_checker_that_was_killed_is_replaced():
    params = Params(response_format={"type": "json_object"})
    params.vet()
    (child := precheck.check_grammar.__self__._child).kill()
    child.wait()
    params.vet()
    with pytest.raises(BadParameter, match="grammar cannot be enforced"):
        Params(grammar="start: (").vet()


class Person(BaseModel):
    name: str
    age: int
    job: Literal["baker", "pilot", "teacher"]


@pytest.mark.full
@pytest.mark.models
async def test_a_real_model_fills_in_a_pydantic_class():
    text = "Give the name, age and job as JSON: Alice is a pilot, and she is 31 years old."
    asked = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 80}
    async with cluster_of("HuggingFaceTB/SmolLM2-135M-Instruct") as cluster, serve(cluster) as api:
        await cluster.rig.drafter("suffix")
        parse = api.client.chat.completions.parse
        reply = await parse(model=api.model, response_format=Person, **asked)
        assert reply.choices[0].message.parsed == Person(name="Alice", age=31, job="pilot")
        reply = await chat(api, {"type": "json_object"}, **asked)
        assert "Alice" in json.loads(reply.choices[0].message.content).values()
