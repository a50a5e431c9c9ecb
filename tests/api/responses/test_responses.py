"""Responses that their client waits for, through real roles on a scripted model."""

import json

import openai
import pytest
import pytest_asyncio

from sdcp.api.responses import history
from sdcp.api.responses.items import messages_of
from sdcp.api.responses.schema import CreateBody
from sdcp.api.responses.tools import custom_input
from sdcp.frontend.request import Message, ToolCall
from tests.api.openai.test_reasoning import THOUGHT, thinking
from tests.frontend.chat.families import WEATHER
from tests.support.responses import check_stream, events_of, gist, valid

pytestmark = pytest.mark.asyncio(loop_scope="module")

CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
TOOL = {"type": "function", **WEATHER["function"]}
CUSTOM = {"type": "custom", "name": "weather", "format": {"type": "text"}}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api(tmp_path_factory):
    async with thinking(
        tmp_path_factory.mktemp("api"), answer=f"Looking.\n{CALL}</tool_call>"
    ) as api:
        yield api


async def post(api, path="", **body):
    body = {"input": "Rain?", "temperature": 0, "max_output_tokens": 400} | body
    return await api.http.post(f"/v1/responses{path}", json=body)


async def both_ways(api, **body):
    """The response, which is the same streamed and not, and the prompt that the model got."""
    whole = (await post(api, **body)).raise_for_status().json()
    events = events_of((await post(api, stream=True, **body)).raise_for_status().text)
    streamed = check_stream(events)
    assert gist(streamed) == gist(whole) and events[-1]["type"] == f"response.{valid(whole).status}"
    return whole


def prompt_of(**body):
    parsed = CreateBody.parse(json.dumps(body).encode())
    return messages_of(parsed.instructions, parsed.input)


async def test_thinking_text_and_a_call_are_items(api):
    response = await both_ways(api, tools=[TOOL], metadata={"k": "v"}, instructions="Be brief.")
    called = ("function_call", '{"city": "Oslo"}')
    assert gist(response) == [("reasoning", THOUGHT), ("message", "Looking."), called]
    assert response["output"][2]["name"] == "weather" and response["status"] == "completed"
    assert (response["metadata"], response["instructions"]) == ({"k": "v"}, "Be brief.")
    assert response["tools"] == [{"strict": False, **TOOL}]
    usage = response["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]
    counted = await post(api, "/input_tokens", tools=[TOOL], instructions="Be brief.")
    assert counted.json()["input_tokens"] == usage["input_tokens"]


async def test_a_custom_tool_gets_plain_text(api):
    assert gist(await both_ways(api, tools=[CUSTOM]))[-1] == ("custom_tool_call", "Oslo")
    numbers = CUSTOM | {"format": {"type": "grammar", "syntax": "regex", "definition": r"\d{3}|x"}}
    named = {"type": "custom", "name": "weather"}
    kind, text = gist(await both_ways(api, tools=[numbers], tool_choice=named))[-1]
    assert kind == "custom_tool_call" and (text == "x" or (text.isdigit() and len(text) == 3))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [('{"input": "a\\nb"}', "a\nb"), ('{"input": "cut', "cut"), ("a b", "a b"), ("[1]", "[1]")],
)
async def test_a_custom_tool_loses_no_text(arguments, text):
    assert custom_input(arguments) == text


async def test_a_call_names_its_namespace(api):
    space = {"type": "namespace", "name": "sky", "tools": [TOOL | {"strict": True}]}
    choice = {"type": "function", "name": "weather", "namespace": "sky"}
    call = (await both_ways(api, tools=[space], tool_choice=choice))["output"][-1]
    assert (call["namespace"], call["name"]) == ("sky", "weather")
    assert prompt_of(input=[call])[0].tool_calls[0].name == "sky__weather"


async def test_a_format_binds_after_thinking(api):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    form = {"type": "json_schema", "name": "w", "schema": schema | {"additionalProperties": False}}
    response = await both_ways(api, text={"format": form, "verbosity": "low"})
    assert gist(response) == [("reasoning", THOUGHT), ("message", '{"a": 1}')]


async def test_a_response_that_is_cut_short_is_incomplete(api):
    response = await both_ways(api, max_output_tokens=4)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["incomplete"]


async def test_logprobs_spell_the_text(api):
    response = await both_ways(api, tools=[TOOL], top_logprobs=2)
    [part] = response["output"][1]["content"]
    assert "".join(entry["token"] for entry in part["logprobs"]) == part["text"] == "Looking."
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}


async def test_a_stored_response_is_continued_as_if_it_were_sent_again(api):
    responses, request = api.client.responses, {"model": api.model, "tools": [TOOL]}
    first = await responses.create(input="Rain?", instructions="Old.", temperature=0, **request)
    assert await responses.retrieve(first.id) == first
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Wet"}
    question = {"role": "user", "content": "Rain?"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    prompts = []
    for way in (
        {"previous_response_id": first.id, "input": [result]},
        {"input": [question, *first.output, result]},
        {"input": [question, *references, result]},
    ):
        api.scorer.passes.clear()
        salt = {"cache_salt": str(len(prompts))}
        second = await responses.create(max_output_tokens=1, extra_body=salt, **request, **way)
        prompts.append([token for [job] in api.scorer.passes for token in job.tokens])
        prompts[-1] = api.cluster.model.tokenizer.decode(prompts[-1][: second.usage.input_tokens])
    assert prompts[0] == prompts[1] == prompts[2]
    assert all(part in prompts[0] for part in ("Rain?", THOUGHT, "Looking.", "Oslo", "Wet"))
    assert "Old." not in prompts[0]

    await responses.delete(first.id)  # the second has all that a third needs
    third = await responses.input_tokens.count(previous_response_id=second.id, **request)
    assert third.input_tokens > second.usage.input_tokens
    with pytest.raises(openai.NotFoundError, match="has been deleted"):
        await responses.retrieve(first.id)
    with pytest.raises(openai.BadRequestError) as refusal:
        await responses.create(previous_response_id=first.id, input="And?", **request)
    assert refusal.value.code == "previous_response_not_found"


async def test_a_request_in_the_shape_of_codexs_is_served(api):
    def message(role):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": role}]}

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: LINE+"}
    response = await both_ways(
        api,
        instructions="Code.",
        input=[*map(message, ("developer", "user", "user"))],
        tools=[TOOL | {"strict": False}, {"type": "custom", "name": "patch", "format": grammar}],
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning={"effort": "medium", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        prompt_cache_key="a",
        client_metadata={"a": "b"},
        store=False,
    )
    assert gist(response)[-1] == ("function_call", '{"city": "Oslo"}')


async def test_a_response_is_stored_only_if_asked(api):
    response = (await post(api, store=False, max_output_tokens=1)).json()
    assert (await api.http.get(f"/v1/responses/{response['id']}")).status_code == 404


async def test_stored_history_has_a_limit(api, monkeypatch):
    first = (await post(api, max_output_tokens=1)).json()
    twice = await post(api, input=[{"id": first["output"][0]["id"]}] * 2)
    assert twice.json()["error"]["param"] == "input[1].id"
    monkeypatch.setattr(history, "MAX_HISTORY_BYTES", 100)
    refusal = await post(api, previous_response_id=first["id"])
    assert "over 100 bytes of stored responses" in refusal.json()["error"]["message"]


async def test_items_make_the_messages_that_templates_expect():
    def text(kind, words):
        return [{"type": kind, "text": words, "annotations": []}]

    items = [
        {"role": "developer", "content": text("input_text", "B")},
        {"role": "user", "content": "Q", "provider_data": {"any": 1}},
        {"type": "reasoning", "id": "rs", "summary": text("summary_text", "T"), "content": None},
        {"role": "assistant", "content": text("output_text", "A"), "phase": "commentary"},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": 'é"'},
        {"type": "function_call_output", "call_id": "1", "output": text("input_text", "R")},
        {"type": "custom_tool_call_output", "call_id": "2", "output": ""},
        {"role": "developer", "content": "C"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
    ]
    calls = [ToolCall("1", "f", "{}"), ToolCall("2", "g", '{"input": "é\\""}')]
    assert prompt_of(instructions="A", input=items) == [
        Message("system", "A\n\nB"),
        Message("user", "Q"),
        Message("assistant", "A", None, "T", calls),
        Message("tool", "R", tool_call_id="1"),
        Message("tool", "", tool_call_id="2"),
        Message("system", "C"),
        Message("assistant", "No", tool_calls=[]),
    ]


DEEP = json.loads('{"a":' * 200 + "1" + "}" * 200)
UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
IMAGE = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"tools": [TOOL, {"type": "web_search", "filters": {}}]}, "tools[1]", "'web_search'"),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, "tools[0]", "'mcp'"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"tool_choice": "any"}, "tool_choice", '"required"'),
        ({"input": IMAGE}, "input[0].content[0]", "'input_image'"),
        ({"input": [{"type": "web_search_call", "action": {}}]}, "input[0]", "'web_search_call'"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": [{"id": "msg_none_0"}]}, "input[0].id", "names no item"),
        ({"input": []}, "input", "required"),
        (
            {"text": {"format": {"type": "json_schema", "schema": DEEP}}},
            "text.format.schema",
            "deep",
        ),
        ({"tools": [{"type": "namespace", "name": "n" * 128, "tools": [TOOL]}]}, "tools", "128"),
        ({"input": "x" * 5000}, "input", "too long"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater"),
        ({"max_output_tokens": 9999, "top_logprobs": 20}, "max_output_tokens", "at most 1560"),
        ({"background": True, "store": False}, "background", "store"),
        ({"sdcp": {"resumable": True}}, "sdcp.resumable", "background"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format", ""),
        ({"tools": [TOOL | {"parameters": UNIQUE, "strict": True}]}, "tools", "uniqueItems"),
    ],
)
async def test_a_refusal_names_its_cause(api, body, param, words):
    refusal = await post(api, **body)
    error = refusal.json()["error"]
    assert (refusal.status_code, error["param"]) == (400, param) and words in error["message"]


async def test_a_schema_that_cannot_be_repeated_is_refused(api):
    body = json.dumps({"input": "a", "tools": [TOOL | {"parameters": {"default": float("nan")}}]})
    headers = {"content-type": "application/json"}
    refusal = await api.http.post("/v1/responses", content=body, headers=headers)
    assert refusal.status_code == 400 and "NaN" in refusal.text


async def test_only_a_background_response_is_streamed_again_or_cancelled(api):
    response = await api.client.responses.create(input="Hi", max_output_tokens=1)
    with pytest.raises(openai.BadRequestError, match="background"):
        await api.client.responses.retrieve(response.id, stream=True)
    with pytest.raises(openai.BadRequestError, match="background"):
        await api.client.responses.cancel(response.id)
    untyped = await api.http.post(f"/v1/responses/{response.id}/cancel")  # as from JavaScript
    assert untyped.status_code == 400 and "background" in untyped.text
