"""Thinking through real roles and the official client. A scripted model stands in for weights."""

import asyncio
import contextlib
import json
from dataclasses import replace

import jsonschema
import pytest

from sdcp.frontend.completion import ServedModel
from sdcp.models import Tokenizer
from tests.api.openai.calls import events_of
from tests.api.serving import Cluster, serve
from tests.frontend.chat.families import (
    END,
    FAMILIES,
    OPENS_THINKING,
    QUESTION,
    WEATHER,
    save_tokenizer,
    tool,
)
from tests.support import toy
from tests.support.cache import until
from tests.support.rig import Rig

THOUGHT = "Should I call <tool_call>\n<function=weather>\n</function>\n</tool_call>? Non, déjà vu."
ANSWER = "It rains."
SCHEMA = WEATHER["function"]["parameters"]
JSON = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}


class Thinker(toy.ToyScorer):
    """Thinks, and then answers, wherever nothing forbids that. Otherwise it is the toy model."""

    def __init__(self, tokenizer, answer=ANSWER, **options):
        super().__init__(vocab=tokenizer.size, **options)
        self._start, self._open, self._close = (
            tokenizer.encode(text)[0] for text in ("<|turn|>", "<think>", "</think>")
        )
        self._thought = tokenizer.encode(f"\n{THOUGHT}\n</think>")
        self._answer = tokenizer.encode(f"\n\n{answer}{END}")

    def logits(self, tokens):
        row, back = super().logits(tokens), tokens[::-1]
        marker = next((t for t in back if t in (self._start, self._open, self._close)), None)
        script = {self._open: self._thought, self._close: self._answer}.get(marker, [])
        if marker == self._start:
            row[self._open] += 30
        elif script and back.index(marker) < len(script):
            row[script[back.index(marker)]] += 30
        return row


@contextlib.asynccontextmanager
async def thinking(folder, template=OPENS_THINKING, inline=False, answer=ANSWER):
    tokenizer = Tokenizer.load(save_tokenizer(folder / "model", "added"), template)
    card = replace(toy.card(), folder=folder / "model", tokenizer=tokenizer.digest)
    async with Rig(folder, card=card) as rig:
        router = (await rig.router()).role
        verifier = await rig.verifier(scorer := Thinker(tokenizer, answer))
        await rig.drafter(Thinker(tokenizer, answer, noise=0.3), suffix=False)
        model = ServedModel(rig.target, tokenizer, inline_reasoning=inline)
        async with serve(Cluster(rig, router, verifier, model)) as api:
            api.scorer = scorer
            yield api


async def ask(api, **members):
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 400, **members}
    return (await api.http.post("/v1/chat/completions", json=body)).raise_for_status().json()


BOTH_WAYS = pytest.mark.parametrize(
    "template", [OPENS_THINKING, FAMILIES["qwen3-coder"].template], ids=["template", "model"]
)


@BOTH_WAYS
async def test_thinking_comes_apart_and_can_be_sent_back(tmp_path, template):
    async with thinking(tmp_path, template) as api:
        chat = api.client.chat.completions
        request = {"model": api.model, "messages": QUESTION, "tools": [WEATHER], "temperature": 0}
        whole = await chat.create(**request)
        [choice] = whole.choices
        assert (choice.message.reasoning, choice.message.reasoning_content) == (THOUGHT, THOUGHT)
        assert (choice.message.content, choice.message.tool_calls) == (ANSWER, None)
        tokens = len(api.cluster.model.tokenizer.encode(f"{THOUGHT}\n"))
        counted = whole.usage.completion_tokens_details.reasoning_tokens
        assert counted == tokens + (template != OPENS_THINKING)  # the line break after <think>

        stream = await chat.create(**request, stream=True, stream_options={"include_usage": True})
        *chunks, last = [chunk async for chunk in stream]
        deltas = [chunk.choices[0].delta for chunk in chunks]
        thoughts = [each.reasoning for each in deltas if hasattr(each, "reasoning")]
        assert len(thoughts) > 1 and "".join(thoughts) == THOUGHT
        assert "".join(each.content or "" for each in deltas) == ANSWER
        assert last.usage.completion_tokens_details.reasoning_tokens == counted

        again = await chat.create(**request | {"messages": [*QUESTION, choice.message, *QUESTION]})
        assert again.usage.prompt_tokens > whole.usage.prompt_tokens + tokens


@BOTH_WAYS
async def test_a_budget_ends_thinking_and_the_answer_follows(tmp_path, template):
    async with thinking(tmp_path, template) as api:
        inside_a_letter = len(api.cluster.model.tokenizer.encode(THOUGHT.split("é")[0])) + 1
        for budget in (0, 7, inside_a_letter + (template != OPENS_THINKING)):
            drafted = await ask(api, thinking_token_budget=budget)
            alone = await ask(api, thinking_budget_tokens=budget, sdcp={"drafters": []})
            message = drafted["choices"][0]["message"]
            assert message == alone["choices"][0]["message"] and message["content"] == ANSWER
            assert THOUGHT.startswith(message.get("reasoning", ""))
            details = drafted["usage"]["completion_tokens_details"]
            assert details["reasoning_tokens"] == budget + (budget > 7)
            assert details["rejected_prediction_tokens"] <= 1  # the drafter knows the budget
        unlimited = await ask(api, thinking_token_budget=-1)
        assert unlimited["choices"][0]["message"]["reasoning"] == THOUGHT


@BOTH_WAYS
@pytest.mark.parametrize(
    "demand",
    [
        {"response_format": JSON},
        {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False},
        {"response_format": JSON, "thinking_token_budget": 40},
    ],
    ids=["schema", "call", "budget"],
)
async def test_a_schema_binds_after_thinking_and_across_a_failover(tmp_path, template, demand):
    request = demand | {"temperature": 0.8, "seed": 5, "sdcp": {"m_max": 2}}
    async with thinking(tmp_path, template) as api:
        [calm] = (await ask(api, **request))["choices"]
        message = calm["message"]
        calls = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
        jsonschema.validate(json.loads(message["content"] or calls[0]), SCHEMA)
        assert THOUGHT.startswith(message["reasoning"])
        assert (message["reasoning"] == THOUGHT) == ("thinking_token_budget" not in demand)
        assert calm["sdcp"]["accepted"] > 0.8 * calm["sdcp"]["drafted"] > 0

        passes, api.scorer.delay_s = len(api.scorer.passes), 0.01
        troubled = asyncio.create_task(ask(api, **request))
        await until(lambda: len(api.scorer.passes) > passes + 3)
        api.scorer.gate.clear()
        await api.cluster.rig.verifier(successor := Thinker(api.cluster.model.tokenizer))
        dying = asyncio.create_task(api.cluster.verifier.kill())
        api.scorer.gate.set()
        await dying
        [moved] = (await troubled)["choices"]
        assert successor.passes
        for call in (*message.get("tool_calls", ()), *moved["message"].get("tool_calls", ())):
            del call["id"]
        assert moved["message"] == message


async def test_a_stream_resumes_inside_thinking_and_inside_typed_arguments(tmp_path):
    call = FAMILIES["qwen3-coder"].calls.replace("Oslo", "150").split("\n<tool_call>")[0]
    tools = [tool("weather", city={"type": "string"}, days={"type": "integer"})]

    body = {"messages": QUESTION, "tools": tools, "temperature": 0, "stream": True}
    body["sdcp"] = {"resumable": True, "m_max": 3}

    def gist(events):
        chunks = (json.loads(e.partition("data: ")[2]) for e in events if "data: {" in e)
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        parts = (c["function"]["arguments"] for d in deltas for c in d.get("tool_calls", ()))
        return "".join(each.get("reasoning", "") for each in deltas), "".join(parts)

    async with thinking(tmp_path, answer=call) as api:
        response = await api.http.post("/v1/chat/completions", json=body)
        events = [event for event in response.text.split("\n\n") if event.startswith("id:")]
        assert gist(events) == (THOUGHT, '{"city": "150", "days": 2}')
        url = f"/sdcp/requests/{response.headers['x-request-id']}/stream"
        for cut in range(0, len(events) - 1, 3):
            rest = await api.http.get(url, headers={"last-event-id": events[cut].split()[1]})
            assert gist(events[: cut + 1] + rest.text.split("\n\n")) == gist(events)


@BOTH_WAYS
async def test_inline_thinking_stays_in_the_content_and_out_of_json(tmp_path, template):
    async with thinking(tmp_path, template, inline=True) as api:
        for tools in ([], [WEATHER]):
            message = (await ask(api, tools=tools))["choices"][0]["message"]
            opening = "" if template == OPENS_THINKING else "<think>\n"
            content = f"{opening}{THOUGHT}\n</think>\n\n{ANSWER}"
            assert message == {"role": "assistant", "content": content, "refusal": None}
        bound = (await ask(api, response_format=JSON))["choices"][0]["message"]
        jsonschema.validate(json.loads(bound["content"]), SCHEMA)


async def test_a_prefill_inside_thinking_goes_on_thinking_also_when_resumed(tmp_path):
    begun = {"role": "assistant", "content": f"<think>\n{THOUGHT[:6]}"}
    members = {"messages": [*QUESTION, begun], "continue_final_message": True, "logprobs": True}
    async with thinking(tmp_path, FAMILIES["qwen3-coder"].template) as api:
        [choice] = (await ask(api, **members))["choices"]
        message, entries = choice["message"], choice["logprobs"]["content"]
        assert (message["reasoning"], message["content"]) == (THOUGHT[6:], ANSWER)
        assert [entry["token"] for entry in entries] == [*ANSWER]
        body = members | {"temperature": 0, "stream": True, "sdcp": {"resumable": True}}
        first = await api.http.post("/v1/chat/completions", json=body)
        again = await api.http.get(f"/sdcp/requests/{first.headers['x-request-id']}/stream")
        deltas = [chunk["choices"][0]["delta"] for _, chunk in events_of(again)]
        assert "".join(delta.get("reasoning", "") for delta in deltas) == THOUGHT[6:]
