"""Measures the inputs of `sdcp plan` that were not given, on this machine."""

import asyncio
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sdcp.cli import output
from sdcp.cluster import LocalCluster, costs, engines, stepped_costs
from sdcp.cluster.catalog import Catalog, draft_models, gather, pinned, served_model
from sdcp.cluster.private import apart
from sdcp.config.settings import NO_DRAFT, Settings
from sdcp.engine.base import Spread
from sdcp.engine.stepping import Stepper
from sdcp.errors import SdcpError
from sdcp.frontend.chat.model import format_of
from sdcp.frontend.completion import ServedModel
from sdcp.frontend.fitting import stop_tokens
from sdcp.frontend.params import Params
from sdcp.frontend.prompts import encode
from sdcp.llm import read_prompt

MAX_PROMPTS = 256
MAX_PROMPT_FILE_BYTES = 1 << 20
ANSWER_TOKENS = 64
_LENGTHS = (0, 1, 2, 3, 4, 5, 6, 7, 11, 15, 23, 31, 47)  # of the proposals whose passes are timed
_PROMPTS = (
    "Explain how a heat pump warms a house in winter.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 210 km in 2.5 hours. How far does it go in 4 hours? Show the steps.",
    "Write a short story about a lighthouse keeper.",
    "Draft an email that asks a colleague to move Tuesday's meeting.",
    "List three planets as JSON, each with its name and number of moons.",
    "What were the main causes of the French Revolution?",
    "Which is better for a beginner, running or swimming, and why?",
)


@dataclass(frozen=True)
class Workload:
    """The conditions under which to measure."""

    streams: int
    m_max: int
    context: int
    prompts: Path | None


async def measure(
    settings: Settings, workload: Workload, wanted: Collection[str], found: dict[str, str]
) -> None:
    """Puts a value in `found` for each flag in `wanted`, as the flag takes it."""
    settings = apart(await asyncio.to_thread(pinned, settings))
    model = await asyncio.to_thread(served_model, settings)
    if set(wanted) - {"--overhead"}:
        found |= await asyncio.to_thread(_of_models, settings, model, workload, wanted)
    if "--overhead" in wanted:
        output.note("timing rounds without the models")
        found["--overhead"] = _ms(await _overhead_s(settings, model, workload.streams))


def _of_models(
    settings: Settings, model: ServedModel, workload: Workload, wanted: Collection[str]
) -> dict[str, str]:
    prompts = _prompts(workload.prompts, model) if "--acceptance" in wanted else []
    drafts = "--draft-step" in wanted or "--acceptance" in wanted
    settings = settings if drafts else replace(settings, draft=(NO_DRAFT,))
    refusal = SdcpError(
        "only a draft model can be measured; give one with --draft, "
        "or give --draft-step and --acceptance"
    )
    if drafts and (len(settings.drafts) != 1 or not draft_models(settings)):
        raise refusal
    catalog = gather(settings, output.note, model)
    if drafts and settings.drafts[0] not in catalog.cards:  # it is a prediction head
        raise refusal
    streams, context, found = workload.streams, workload.context, {}
    answers: list[list[int]] = []
    if "--pass" in wanted or prompts:
        with _loaded(catalog, False) as target:
            way = stepped_costs if isinstance(target, Stepper) else costs
            if "--pass" in wanted:
                output.note("timing the target's passes")
                lengths = [*(m for m in _LENGTHS if m < workload.m_max), workload.m_max]
                shapes = [(streams, m + 1) for m in lengths]
                found["--pass"] = _times(way.pass_seconds(target, shapes, context))
            if prompts:
                output.note(f"answering {len(prompts)} prompts")
                tokenizer = model.tokenizer
                ends = format_of(tokenizer).turn_ends if tokenizer.has_chat_template else ()
                stops = stop_tokens(Params(), tokenizer, ends)
                answers += way.greedy_answers(target, prompts, ANSWER_TOKENS, stops)
        del target  # its memory is free for the draft model
    if drafts:
        with _loaded(catalog, True) as draft:
            output.note("measuring the draft model")
            if "--draft-step" in wanted:
                counts = sorted({-(-streams // 2**halvings) for halvings in range(9)})
                shapes = [(count, 1) for count in counts]
                found["--draft-step"] = _times(costs.pass_seconds(draft, shapes, context))
            if prompts:
                found["--acceptance"] = f"{costs.agreement(draft, prompts, answers):.3f}"
    return found


@contextmanager
def _loaded(catalog: Catalog, is_draft: bool) -> Iterator[Any]:
    """A `Scorer`, or for the target perhaps a `Stepper`."""
    settings = catalog.settings
    card = catalog.cards[settings.drafts[0] if is_draft else settings.target_model]
    own = settings.draft_engine if is_draft else settings.engine
    kv_bytes, longest = settings.kv_memory_bytes or 0, settings.max_model_len or 0
    own = replace(own, host_kv_bytes=kv_bytes, max_model_len=longest)
    output.note(f"loading {card.name}")
    engine = engines.load(card, own, is_draft)
    try:
        yield engine
    finally:
        if isinstance(engine, Spread):
            engine.close()


async def _overhead_s(settings: Settings, model: ServedModel, streams: int) -> float:
    instant: dict[str, Any] = {
        "factory": f"{costs.Instant.__module__}:{costs.Instant.__name__}",
        "args": (),
        "device": "cpu",
    }
    settings = replace(
        settings,
        draft=(settings.target_model,),
        head=None,
        adapters=(),
        always_speculate=True,
        engine=replace(settings.engine, tensor_parallel=1, max_draft=None, **instant),
        draft_engine=replace(settings.draft_engine, **instant),
        drafter=replace(settings.drafter, suffix=False),
    )
    async with LocalCluster(settings, model=model) as cluster:
        verifier, target = cluster.verifiers[0], cluster.model.target
        return await cluster.unless_lost(
            costs.round_seconds(cluster.router, verifier, target, streams)
        )


def read_prompts(path: Path) -> dict[int, str]:
    """The lines of a file that are not blank, by their numbers."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PROMPT_FILE_BYTES + 1)
        if len(data) > MAX_PROMPT_FILE_BYTES:
            raise SdcpError(f"{path} is over {MAX_PROMPT_FILE_BYTES:,} bytes")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise SdcpError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SdcpError(f"{path} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise SdcpError(f"{path} holds NUL bytes, as UTF-16 does; save the file as UTF-8")
    lines = enumerate(re.split(r"\r\n?|\n", text), 1)
    prompts = {number: line for number, line in lines if line.strip()}
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise SdcpError(f"{path} needs 1 to {MAX_PROMPTS} prompts, one a line, not {len(prompts)}")
    return prompts


def _prompts(path: Path | None, model: ServedModel) -> list[list[int]]:
    prompts = []
    for number, text in (read_prompts(path) if path else dict(enumerate(_PROMPTS, 1))).items():
        prompts.append(encode(read_prompt(model.tokenizer, text, False), model.tokenizer))
        if len(prompts[-1]) + ANSWER_TOKENS > model.target.context:
            raise SdcpError(
                f"line {number} of {path or 'the built-in prompts'} has {len(prompts[-1])} tokens, "
                f"which leaves no room for {ANSWER_TOKENS} more in a context of "
                f"{model.target.context}"
            )
    return prompts


def _ms(seconds: float) -> str:
    return f"{max(round(1000 * seconds, 3), 0.001):g}"


def _times(seconds: dict[int, float]) -> str:
    return ",".join(f"{rows}={_ms(each)}" for rows, each in seconds.items())
