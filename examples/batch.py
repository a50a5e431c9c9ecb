"""Answers several prompts at once. Usage: python batch.py [TARGET [DRAFT]]"""

import asyncio
import sys

import sdcp

PROMPTS = ["Name a river.", "Name a mountain.", "Name a desert."]


async def main(target: str | None = None, draft: str | None = None) -> None:
    params = sdcp.Params(max_tokens=32, temperature=0.7, seed=1)
    settings = sdcp.Settings(generation_config="auto")  # for what `params` leaves out
    async with sdcp.AsyncLLM(target, draft, settings) as llm:
        results = await asyncio.gather(*(llm.generate(prompt, params) for prompt in PROMPTS))
    for prompt, result in zip(PROMPTS, results, strict=True):
        print(prompt, ascii(result.text))


asyncio.run(main(*sys.argv[1:]))
