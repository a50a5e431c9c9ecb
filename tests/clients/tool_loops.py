"""Two-turn tool loops as each client's own manual writes them. Prints what happened, as JSON.

Only the environment points the clients at the server. It needs target/clients on its path.
"""

import asyncio
import json
import sys

import agents
import anthropic
import pydantic_ai

MODEL, QUESTION = sys.argv[1:]
cities = []


def get_weather(city: str) -> str:
    """Gives the weather in a city."""
    cities.append(city)
    return "It is snowing."


async def openai_agents(streamed):
    agent = agents.Agent(name="Assistant", model=MODEL, tools=[agents.function_tool(get_weather)])
    if not streamed:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def with_pydantic_ai(provider, streamed):
    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[get_weather])

    async def read(_context, events):
        async for _ in events:
            pass

    return (await agent.run(QUESTION, event_stream_handler=read if streamed else None)).output


async def anthropic_sdk(streamed):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=200,
        tools=[anthropic.beta_tool(get_weather)],
        messages=[{"role": "user", "content": QUESTION}],
        stream=streamed,
    )
    return runner.until_done().content[-1].text


LOOPS = {
    "openai-agents": openai_agents,
    "pydantic-ai, openai": lambda streamed: with_pydantic_ai("openai", streamed),
    "pydantic-ai, anthropic": lambda streamed: with_pydantic_ai("anthropic", streamed),
    "anthropic": anthropic_sdk,
}


async def main():
    for name, loop in LOOPS.items():
        for streamed in (False, True):
            answer = await loop(streamed)
            print(json.dumps([name, streamed, cities, answer]), flush=True)
            cities.clear()


asyncio.run(main())
