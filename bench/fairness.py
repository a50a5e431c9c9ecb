"""What one client's load costs another, as ratios against the same request alone.

python -m bench.fairness [--target M] [--runs 5] [--only short gap keys kv]

short  A short request's first token, sent 0.5 s after a long prompt.
gap    A running stream's gaps during a long prompt's prefill, and that prefill's own time.
keys   A quiet key's first token, while another fills its share with choices and long prompts.
kv     The positions computed for 32 requests of 100 + 200 tokens, in 2,048 positions of KV.
"""

import argparse
import itertools
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from bench import served
from bench.client import connect
from bench.contenders import NO_PROMPT_CACHE
from bench.measure import hardware, interleave, print_table, ratio, spread
from bench.workload import Prompt, load_prompts, parser, prompt_of_length, run_main
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer, locate

_LONG_TOKENS = 3000
_MARKS = itertools.count(1000)

Row = list[object]


class _Enough(Exception):
    pass


@dataclass(frozen=True)
class Bench:
    server: served.Server
    prompts: Sequence[Prompt]
    short: list[int]
    runs: int

    def long(self, length: int = _LONG_TOKENS) -> list[int]:
        """A prompt that shares no KV with any other."""
        return [next(_MARKS), *prompt_of_length(self.prompts, length - 1)]

    def short_first_token_s(self) -> float:
        return self.server.complete([next(_MARKS), *self.short[1:]], 1).first_token_s

    @contextmanager
    def sent(self, key: str, *bodies: dict[str, object]) -> Iterator[list[int]]:
        """Sends requests, yields their statuses, and then hangs up and waits for quiet."""
        with connect(key) as client, ExitStack() as streams:
            url = f"{self.server.url}/v1/completions"
            requests = (client.stream("POST", url, json=body | {"stream": True}) for body in bodies)
            yield [streams.enter_context(request).status_code for request in requests]
        while self.server.metrics()["sdcp_sessions", "verifier"]:
            time.sleep(0.1)
        time.sleep(0.5)


def _row(name: str, loaded: Sequence[float], alone: Sequence[float]) -> Row:
    return [name, f"{spread(alone):.3f}", f"{spread(loaded):.3f}", ratio(loaded, alone)]


def short(bench: Bench) -> list[Row]:
    def behind() -> float:
        with bench.sent("quiet", {"prompt": bench.long(), "max_tokens": 1}):
            time.sleep(0.5)
            return bench.short_first_token_s()

    samples = interleave({"alone": bench.short_first_token_s, "behind": behind}, 3 * bench.runs)
    return [_row("first token behind a long prompt, s", samples["behind"], samples["alone"])]


def gap(bench: Bench) -> list[Row]:
    def prefill_s() -> float:
        return bench.server.complete(bench.long(), 1).first_token_s

    def stream(prompt: list[int]) -> tuple[list[float], list[float], float]:
        """The gaps before the prefill and during it, and its time."""
        times: list[float] = []
        going, done = threading.Event(), threading.Event()

        def note(_count: int) -> None:
            times.append(time.perf_counter())
            if len(times) > 30:
                going.set()
            if done.is_set():
                raise _Enough

        def follow() -> None:
            with suppress(_Enough):
                bench.server.complete(prompt, 4000, note, ignore_eos=True)

        with ThreadPoolExecutor(1) as pool:
            following = pool.submit(follow)
            following.add_done_callback(lambda _: going.set())
            going.wait()
            began, seconds = time.perf_counter(), prefill_s()
            done.set()
            following.result()
        gaps = [(end, end - start) for start, end in itertools.pairwise(times[2:])]
        before = [each for end, each in gaps if end < began]
        return before, [each for end, each in gaps if end >= began], seconds

    alone_s, results = [], []
    for prompt in itertools.islice(itertools.cycle(bench.prompts), bench.runs):
        alone_s.append(prefill_s())
        results.append(stream(prompt.tokens))
    before, during, beside_s = zip(*results, strict=True)

    def slow(gaps: list[float]) -> float:
        return statistics.quantiles(gaps, n=20, method="inclusive")[-1]

    return [
        _row("mean gap, s", [*map(statistics.mean, during)], [*map(statistics.mean, before)]),
        _row("95th percentile of gaps, s", [*map(slow, during)], [*map(slow, before)]),
        _row("the prefill, s", beside_s, alone_s),
    ]


def keys(bench: Bench) -> list[Row]:
    def three() -> float:
        seconds = []
        for _ in range(3):
            seconds.append(bench.short_first_token_s())
            time.sleep(0.37)
        return statistics.median(seconds)

    def beside() -> float:
        long: list[dict[str, object]] = [{"prompt": bench.long()} for _ in range(4)]
        many = {"prompt": bench.short, "n": 128, "max_tokens": 200, "ignore_eos": True}
        with bench.sent("busy", *long, *[many] * 8) as statuses:
            if 429 not in statuses:
                raise SdcpError(f"the busy key did not reach its limit: {statuses}")
            time.sleep(2)
            return three()

    samples = interleave({"alone": three, "beside": beside}, bench.runs, warmups=0)
    return [_row("a quiet key's first token, s", samples["beside"], samples["alone"])]


def kv(bench: Bench, model: str) -> list[Row]:
    """With a small model as the target and no drafter, so that only repeats are extra."""
    flags = ["--target", model, "--draft", "none"]
    with served.serve(flags, f"{NO_PROMPT_CACHE}engine.kv_tokens = 2048") as server:
        before = server.metrics()["sdcp_computed_positions", "verifier"]
        with ThreadPoolExecutor(32) as pool:
            prompts = [bench.long(100) for _ in range(32)]
            runs = pool.map(lambda prompt: server.complete(prompt, 200, ignore_eos=True), prompts)
            needed = sum(100 + run.tokens - 1 for run in runs)
        computed = server.metrics()["sdcp_computed_positions", "verifier"] - before
    return [["positions computed with short KV", needed, round(computed), computed / needed]]


def _options() -> argparse.Namespace:
    arguments = parser(__doc__)
    arguments.add_argument("--runs", type=int, default=5)
    arguments.add_argument("--only", nargs="+", default=["short", "gap", "keys", "kv"])
    return arguments.parse_args()


def main() -> None:
    options = _options()
    tokenizer = Tokenizer.load(locate(options.target))
    prompts = load_prompts(options.prompts, options.per_category, tokenizer)
    greeting = tokenizer.encode_chat([{"role": "user", "content": "Say hi"}])
    print(hardware())
    flags = ["--target", options.target, "--draft", options.draft]
    rows: list[Row] = []
    with served.serve(flags, f'{NO_PROMPT_CACHE}api.keys = ["quiet", "busy"]') as server:
        bench = Bench(replace(server, key="quiet"), prompts, greeting, options.runs)
        for measure in (short, gap, keys):
            rows += measure(bench) if measure.__name__ in options.only else []
    rows += kv(bench, options.draft) if "kv" in options.only else []
    print_table(["measure", "alone, or needed", "under load", "ratio"], rows)


if __name__ == "__main__":
    run_main(main)
