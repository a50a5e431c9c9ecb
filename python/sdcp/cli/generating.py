"""`sdcp generate`: answers one prompt with a cluster in this process."""

import asyncio
import json
import sys
from dataclasses import asdict, replace
from typing import Any

from sdcp.cli import output
from sdcp.cluster import LocalCluster
from sdcp.cluster.catalog import pinned, served_model
from sdcp.cluster.private import apart
from sdcp.config.settings import Settings
from sdcp.errors import SdcpError
from sdcp.frontend.chat.model import format_of
from sdcp.frontend.completion import NO_CHAT, ChatTerms, Completion
from sdcp.frontend.params import Params
from sdcp.frontend.prompts import encode
from sdcp.llm import Result, read_prompt
from sdcp.protocol.codes import Rule
from sdcp.protocol.contract import rules_on_offer
from sdcp.router.request import Speculation
from sdcp.verifier.service import Verifier


def params_from(settings: Settings, rule: int | None, **sampling: Any) -> Params:
    """Makes `Params` of the flags, and refuses a bad rule before a model loads."""
    params = Params(**sampling, speculation=Speculation(rule=rule))
    offered = sorted(map(int, rules_on_offer(settings.extensions)))
    if rule is not None and rule not in offered:
        raise SdcpError(f"--rule needs one of {', '.join(map(str, offered))}, not {rule}")
    if rule == Rule.GREEDY and params.sampling()["temperature_milli"]:
        raise SdcpError("--rule 1 is greedy, so it needs a temperature of 0")
    return params


async def generate(settings: Settings, text: str, params: Params, raw: bool, as_json: bool) -> None:
    settings = apart(settings)
    if not text:
        raise SdcpError("the prompt is empty")
    settings = await asyncio.to_thread(pinned, settings)
    model = await asyncio.to_thread(served_model, settings)
    read = read_prompt(model.tokenizer, text, raw)
    prompt = encode(read, model.tokenizer)
    chat = NO_CHAT if isinstance(read, str) else ChatTerms(format_of(model.tokenizer).turn_ends, {})
    if len(prompt) >= model.target.context:
        raise SdcpError(
            f"the prompt is too long: it has {len(prompt)} tokens, and the context of "
            f"{model.target.name} holds {model.target.context}, the answer included"
        )
    async with LocalCluster(settings, progress=output.note, model=model) as cluster:
        starting = Completion.start(cluster.router, cluster.model, prompt, params, chat=chat)
        with await cluster.unless_lost(starting) as completion:
            await cluster.unless_lost(completion.wait() if as_json else _stream(completion))
        result = Result.of(completion)
        if result.rounds is None:
            result = _counted_by(cluster.verifiers[0], result)
    if as_json:
        members = {name: value for name, value in asdict(result).items() if "logprobs" not in name}
        await asyncio.to_thread(output.write, json.dumps(members) + "\n")
    output.note(_summary(result))


async def _stream(completion: Completion) -> None:
    """Prints text as it comes, from a thread, so a slow reader stalls neither roles nor Ctrl-C."""
    shown = output.inert if sys.stdout is not None and sys.stdout.isatty() else str
    try:
        async for delta in completion:
            if delta.text:
                await asyncio.to_thread(output.write, shown(delta.text))
    except BaseException:
        if completion.text and sys.stdout.isatty():
            output.note("")
        raise
    await asyncio.to_thread(output.write, "\n")


def _counted_by(verifier: Verifier, result: Result) -> Result:
    """Fills in counts from the verifier's metrics: without extensions none reach the router."""

    def count(name: str) -> int:
        return int(verifier.metrics.get_sample_value(f"sdcp_{name}_total") or 0)

    return replace(
        result,
        rounds=count("spec_decode_num_drafts") + count("self_decoded_tokens"),
        drafted=count("spec_decode_num_draft_tokens"),
        accepted=count("spec_decode_num_accepted_tokens"),
    )


def _summary(result: Result) -> str:
    parts = [f"{len(result.token_ids)} tokens ({result.finish_reason})"]
    if result.decode_tokens_per_s is not None:
        parts.append(f"{result.decode_tokens_per_s:.1f} tokens/s")
    if result.first_token_s is not None:
        parts.append(f"first after {result.first_token_s:.2f} s")
    if result.drafted:
        share = (result.accepted or 0) / result.drafted
        parts.append(f"{result.accepted} of {result.drafted} drafted accepted ({share:.0%})")
    else:
        parts.append("none drafted")
    return ", ".join(parts)
