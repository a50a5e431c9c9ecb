"""The real clients with their default settings, against a real model on loopback."""

import asyncio
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import anthropic
import pytest
import pytest_asyncio
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from pydantic import TypeAdapter

from sdcp.api import server
from sdcp.models import locate
from tests.api.serving import cluster_of, serve
from tests.support.commands import ROOT
from tests.support.responses import check_stream, events_of, valid

pytestmark = [pytest.mark.full, pytest.mark.models, pytest.mark.asyncio(loop_scope="module")]

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = "Call get_weather for Oslo, and tell me the weather."


def recording(app, exchanges):
    """An ASGI application that lists each request's path and its reply."""

    async def record(scope, receive, send):
        exchanges.append((scope["path"], reply := bytearray()))

        async def keep(message):
            reply.extend(message.get("body", b""))
            await send(message)

        await app(scope, receive, keep)

    return record


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api():
    exchanges, application = [], server.application
    async with cluster_of(locate(MODEL)) as cluster:
        await cluster.rig.drafter("suffix")
        # So small a model calls a tool reliably only when greedy, which is the server's default.
        target = replace(cluster.model.target, name="smol")  # to openai-agents, a/b has a provider
        model = replace(cluster.model, target=target, defaults={"temperature": 0})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(server, "application", lambda *a: recording(application(*a), exchanges))
            async with serve(cluster._replace(model=model)) as api:
                api.exchanges = exchanges
                yield api


def check_message(text):
    if text.startswith("{"):
        BetaMessage.model_validate_json(text, strict=True)
        return
    events = [line[6:] for line in text.splitlines() if line.startswith("data: ")]
    for event in events:
        if json.loads(event)["type"] != "ping":  # which the client drops, and has no type for
            TypeAdapter(BetaRawMessageStreamEvent).validate_json(event, strict=True)
    assert json.loads(events[-1])["type"] == "message_stop"


def check_response(text):
    valid(json.loads(text) if text.startswith("{") else check_stream(events_of(text)))


async def test_each_client_runs_a_tool_loop_streamed_and_not(api):
    api.exchanges.clear()
    environ = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(ROOT / "target/clients"),
        "OPENAI_BASE_URL": f"{api.server.url}/v1",
        "ANTHROPIC_BASE_URL": api.server.url,
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_API_KEY": "unused",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # else it reports each run to OpenAI
    }
    script = Path(__file__).with_name("tool_loops.py")
    child = await asyncio.create_subprocess_exec(
        sys.executable, script, api.model, QUESTION, env=environ, stdout=-1, stderr=-1
    )
    printed, errors = await child.communicate()
    assert child.returncode == 0, printed.decode() + errors.decode()
    loops = [*map(json.loads, printed.splitlines())]
    assert len(loops) == 8
    for name, streamed, cities, answer in loops:
        assert cities == ["Oslo"] and "snow" in answer, (name, streamed)
    # Anthropic's runner first asks for a thread, and goes on without one.
    api.exchanges[:] = [each for each in api.exchanges if b"thread_unsupported" not in each[1]]
    assert [path for path, _ in api.exchanges] == ["/v1/responses"] * 8 + ["/v1/messages"] * 8
    assert [reply.startswith(b"event:") for _, reply in api.exchanges] == [0, 0, 1, 1] * 4
    for path, reply in api.exchanges:
        (check_message if path == "/v1/messages" else check_response)(reply.decode())


async def test_one_seed_gives_one_text_through_every_api(api):
    async def texts(seed):
        system, user = "Be a poet.", [{"role": "user", "content": "Describe rain."}]
        common = {"model": api.model, "temperature": 1}
        chat = await api.client.chat.completions.create(
            messages=[{"role": "system", "content": system}, *user],
            max_tokens=24,
            seed=seed,
            **common,
        )
        response = await api.client.responses.create(
            instructions=system,
            input=user,
            max_output_tokens=24,
            extra_body={"seed": seed},
            **common,
        )
        async with anthropic.AsyncAnthropic(base_url=api.server.url, api_key="unused") as client:
            own = {"seed": seed, "temperature": 1}
            message = await client.messages.create(
                model=api.model, system=system, messages=user, max_tokens=24, extra_body=own
            )
        return {chat.choices[0].message.content, response.output_text, message.content[0].text}

    first, second = await texts(1), await texts(2)
    assert len(first) == len(second) == 1 and first != second
