"""Times `sdcp serve` through its streaming API.

The streams of a load start together and have no end in sight. A window is timed once all of them
are decoding, however long their prefill took, and then they are cancelled.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from random import Random

import httpx

from bench.client import connect
from bench.gpu.plan import Load, Plan
from bench.gpu.report import Sample, ServerFigures
from bench.gpu.streams import Streams
from bench.served import Server, parse_metrics
from sdcp.errors import SdcpError

SAMPLING = {"temperature": 0.7, "top_p": 0.95}
_MAX_TOKENS = 8192
_SETTLING_TOKENS = 8  # a drafter may still be reading a prompt when its first token leaves
_LONGEST_WINDOW_S = 6.0
_IDLE_WAIT_S = 10.0


def samples(
    name: str, server: Server, plan: Plan, loads: Sequence[Load], runs: Callable[[Load], int]
) -> Iterator[Sample]:
    """Goes on after a load that fails, and raises SdcpError for it at the end."""
    random, warm, failed = Random(0), set(), []
    for load in loads:
        try:
            if load.sampled not in warm:
                _warm_up(server, plan, load.sampled, random)
                warm.add(load.sampled)
            for _ in range(runs(load)):
                yield measure(name, server, plan, load, random)
        except (SdcpError, OSError, httpx.TransportError) as error:
            print(f"{load}: {error}")
            failed.append(str(load))
    if failed:
        raise SdcpError(f"these loads failed: {', '.join(failed)}")


def _warm_up(server: Server, plan: Plan, sampled: bool, random: Random) -> None:
    bodies = _bodies(plan.prompts(Load(1, plan.long_context), random), sampled)
    with closing(Streams(server.url, bodies)) as streams:
        streams.read_until(lambda: streams.count > plan.tokens // 4)


def _bodies(prompts: list[list[int]], sampled: bool) -> list[dict[str, object]]:
    return [
        {"prompt": prompt, "max_tokens": _MAX_TOKENS, "temperature": 0}
        | ({**SAMPLING, "seed": seed} if sampled else {})
        for seed, prompt in enumerate(prompts)
    ]


def measure(name: str, server: Server, plan: Plan, load: Load, random: Random) -> Sample:
    """Times one run of a load, and leaves the server idle."""
    _await_idle(server)
    prompts = plan.prompts(load, random)
    with closing(Streams(server.url, _bodies(prompts, load.sampled))) as streams:
        streams.read_until(lambda: all(each.count >= _SETTLING_TOKENS for each in streams.each))
        before = _counters(server)
        streams.catch_up()
        first, opened_at, cpu_s = streams.count, time.perf_counter(), time.process_time()

        def is_full() -> bool:
            enough = streams.count - first >= load.streams * plan.tokens
            return time.perf_counter() - opened_at > (plan.least_s if enough else _LONGEST_WINDOW_S)

        streams.read_until(is_full)
        closed_at, cpu_s = time.perf_counter(), time.process_time() - cpu_s
        after = _counters(server)
    _await_idle(server)
    spent = {key: after[key] - before[key] for key in after}
    rate = (streams.count - first) / (closed_at - opened_at)
    # The counters span more than the window, and reading them holds the server up.
    spent["wall_s"] = spent["committed"] / rate
    outputs = [each.tokens() for each in streams.each]
    first_token_s = [each.first_token_at - streams.began_at for each in streams.each]
    return Sample(
        name,
        load,
        tokens_per_s=rate,
        context=load.context + (first + streams.count) / 2 / load.streams,
        whole_tokens_per_s=streams.count / (closed_at - streams.began_at),
        first_token_s=statistics.median(first_token_s),
        last_first_token_s=max(first_token_s),
        checked=sum(map(len, outputs)),
        wrong=sum(map(plan.count_wrong, prompts, outputs)),
        server=ServerFigures(**spent, client_share=cpu_s / (closed_at - opened_at)),
    )


def _counters(server: Server) -> dict[str, float]:
    """The running totals from which `ServerFigures` are taken."""
    with connect() as client:
        page = client.get(f"{server.url}/metrics").text
    roles, positions = parse_metrics(page), parse_metrics(page, "position")
    if ("sdcp_forward_seconds", "verifier") not in roles:
        raise SdcpError("the verifier gave no metrics")
    return {
        "verifier_s": roles["sdcp_forward_seconds", "verifier"],
        "drafter_s": roles["sdcp_forward_seconds", "drafter"],
        "committed": roles["sdcp_committed_tokens_total", "verifier"],
        "self_decoded": roles["sdcp_self_decoded_tokens_total", "verifier"],
        "proposals": roles["sdcp_spec_decode_num_drafts_total", "verifier"],
        "proposed": roles["sdcp_spec_decode_num_draft_tokens_total", "verifier"],
        "first_accepted": positions["sdcp_spec_decode_num_accepted_tokens_per_pos_total", "0"],
    }


def _await_idle(server: Server) -> None:
    deadline = time.monotonic() + _IDLE_WAIT_S
    while server.metrics()["sdcp_sessions", "verifier"]:
        if time.monotonic() > deadline:
            raise SdcpError(f"cancelled streams were still running after {_IDLE_WAIT_S:.0f} s")
        time.sleep(0.05)
