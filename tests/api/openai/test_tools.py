"""Tool calls as the official client sees them."""

import json

import jsonschema
import openai
import pydantic
import pytest

from tests.api.serving import cluster_of, serve
from tests.frontend.chat.families import EOS, TOOLS, WEATHER, tiny_family_model

QUESTION = [{"role": "user", "content": "Rain?"}]
NAMED = {"type": "function", "function": {"name": "weather"}}


def gist(message):
    return message.content or None, [
        (c.function.name, c.function.arguments) for c in message.tool_calls
    ]


@pytest.mark.parametrize("family", ["qwen3", "llama3", "glm", "gpt-oss"])
async def test_a_random_model_makes_valid_calls_whole_streamed_and_resumed(tmp_path, family):
    target = tiny_family_model(tmp_path / "target", family)
    async with cluster_of(target) as cluster, serve(cluster) as api:
        await cluster.rig.drafter("suffix")
        chat = api.client.chat.completions
        request = {"model": api.model, "messages": QUESTION, "tools": TOOLS, "seed": 2}
        request["extra_body"] = budget = {"thinking_token_budget": 4}
        request["logit_bias"] = {str(EOS): 100, str(ord("]")): 100}
        for choice in ("required", NAMED):
            [whole] = (await chat.create(**request, tool_choice=choice)).choices
            assert whole.finish_reason == "tool_calls" and whole.message.content is None
        [call] = whole.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])
        async with chat.stream(**request, tool_choice=NAMED) as stream:
            [streamed] = (await stream.get_final_completion()).choices
        assert (gist(streamed.message), streamed.finish_reason) == (
            gist(whole.message),
            "tool_calls",
        )

        del request["extra_body"]
        resumable = budget | {"tool_choice": NAMED, "stream": True, "sdcp": {"resumable": True}}
        response = await api.http.post("/v1/chat/completions", json=request | resumable)
        events = response.text.split("\n\n")
        cut = next(at for at, event in enumerate(events) if "call_" in event)
        headers = {"last-event-id": events[cut].split()[1]}
        url = f"/sdcp/requests/{response.headers['x-request-id']}/stream"
        rest = (await api.http.get(url, headers=headers)).text.split("\n\n")
        chunks = [e.partition("data: ")[2] for e in events[: cut + 1] + rest if 'tool_calls":' in e]
        parts = [json.loads(c)["choices"][0]["delta"]["tool_calls"][0] for c in chunks]
        assert ["id" in part for part in parts] == [True] + [False] * (len(parts) - 1)
        assert "".join(part["function"]["arguments"] for part in parts) == call.function.arguments


class Weather(pydantic.BaseModel):
    """Gives the weather in a city."""

    city: str


@pytest.mark.full
@pytest.mark.models
async def test_a_real_model_calls_a_tool_and_uses_its_result():
    async with cluster_of("HuggingFaceTB/SmolLM2-360M-Instruct") as cluster, serve(cluster) as api:
        await cluster.rig.drafter("suffix")
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        tools = [openai.pydantic_function_tool(Weather, name="get_weather")]
        request = {"model": api.model, "tools": tools, "temperature": 0, "max_tokens": 48}
        first = await api.client.chat.completions.parse(
            messages=messages, tool_choice="required", parallel_tool_calls=False, **request
        )
        [call] = first.choices[0].message.tool_calls
        assert call.function.parsed_arguments == Weather(city="Oslo")
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": "Snow, 17 degrees below zero.",
        }
        messages += [first.choices[0].message, result]
        [second] = (await api.client.chat.completions.create(messages=messages, **request)).choices
        assert second.message.tool_calls is None and "17" in second.message.content
