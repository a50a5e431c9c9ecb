"""One request on a real tiny model, and ways to see how much of it was computed."""

from sdcp.engine.base import EngineOptions
from sdcp.engine.load import load
from tests.support.cache import until
from tests.support.rig import read

PROMPT = [(7 * n) % 251 for n in range(150)]
REQUEST = {"max_tokens": 40, "sampling": {"seed": 1}, "options": {"logprobs": 3}}


def counted(folder, **options):
    """The real engine, noting how many positions it has computed for sessions."""
    scorer = load(folder, EngineOptions(**options))
    score, scorer.computed = scorer.score, 0

    def counting(jobs):
        scorer.computed += sum(
            len(job.tokens) for job in jobs if job.sequence and job[1:3] != (0, [0])
        )
        return score(jobs)

    scorer.score = counting
    return scorer


async def answer(rig, prompt=PROMPT, **changes):
    """The tokens with their exact logprobs, and how much of the prompt was not computed."""
    generation = await rig.generate(prompt, **REQUEST | changes)
    await read(generation)
    [chunk] = [chunk async for chunk in generation]
    return (chunk.tokens, chunk.logprobs), generation.cached_tokens


async def published(node, pages):
    await until(lambda: node.metric("sdcp_kv_pages_published") >= pages)
