"""What a forward pass costs: by rows, against memory bandwidth, for prefill and for a draft step.

python -m bench.engine [--target M] [--draft M] [--context N] [--rows N ...] [--prefill N]
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.measure import hardware, interleave, per_call_s, print_table, ratio, spread
from sdcp._native.kernels import Cpu
from sdcp.engine.base import EngineOptions, Job, Scorer, SharedKv
from sdcp.engine.load import load
from sdcp.errors import SdcpError
from sdcp.models import Checkpoint, locate

# Far more than any cache holds.
BANDWIDTH_BYTES = 1 << 30
DRAFT_SAMPLE_S = 0.2


def tokens(scorer: Scorer, count: int) -> list[int]:
    return [int(token) for token in np.random.default_rng(0).integers(scorer.vocab, size=count)]


def timed_load(name: str, options: EngineOptions) -> tuple[Path, Scorer]:
    folder = locate(name)
    start = time.perf_counter()
    scorer = load(folder, options)
    print(f"\n{name}, dtype {options.dtype}, loaded in {time.perf_counter() - start:.1f} s")
    return folder, scorer


def pass_s(scorer: Scorer, context: int, rows: int, at_least_s: float) -> Callable[[], float]:
    jobs = [Job(0, context, tokens(scorer, rows), rows)]
    return per_call_s(lambda: scorer.score(jobs), at_least_s)


def read_s(threads: int, size_bytes: int) -> Callable[[], float]:
    """How long numpy, on as many threads as the engine, takes to read that much memory."""
    parts = np.array_split(np.ones(BANDWIDTH_BYTES, np.uint8), threads)

    def read() -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(np.max, parts))

    sample = per_call_s(read, 0.1)
    return lambda: sample() * size_bytes / BANDWIDTH_BYTES


def milliseconds(samples: list[float]) -> str:
    return f"{spread([seconds * 1e3 for seconds in samples]):.1f}"


def report_prefill(scorer: Scorer, length: int, runs: int) -> None:
    jobs = [Job(1, 0, tokens(scorer, length), 1)]
    samples = interleave({"prefill": per_call_s(lambda: scorer.score(jobs))}, runs, warmups=0)
    scorer.release(1)
    rate = spread([length / seconds for seconds in samples["prefill"]])
    print(f"prefill of {length} tokens: {rate:.0f} tokens/s")


def report_blocks(scorer: Scorer, runs: int) -> None:
    """Against numpy's copy of as many bytes, to and from an odd address."""
    assert isinstance(scorer, SharedKv)
    scorer.score([Job(1, 0, tokens(scorer, scorer.block_tokens), 0)])
    scorer.pin(0, 1, 0)
    outside, inside = (
        np.ones(scorer.block_bytes + 1, np.uint8)[1:],
        np.ones(scorer.block_bytes, np.uint8),
    )

    def write() -> None:
        scorer.write_block(1, outside.data)
        scorer.unpin(1)

    contenders = {
        "memcpy": per_call_s(lambda: np.copyto(outside, inside)),
        "read": per_call_s(lambda: scorer.read_block(0, outside.data)),
        "write": per_call_s(write),
    }
    rates = [
        [name, f"{spread([scorer.block_bytes / each / 1e9 for each in seconds]):.1f}"]
        for name, seconds in interleave(contenders, runs).items()
    ]
    print_table([f"a block of {scorer.block_bytes} bytes", "GB/s"], rates)
    scorer.unpin(0)
    scorer.release(1)


def report_target(args: argparse.Namespace) -> None:
    folder, scorer = timed_load(args.target, EngineOptions(args.device, args.dtype, args.threads))
    scorer.score([Job(0, 0, tokens(scorer, args.context), 0)])
    names = [str(rows) for rows in sorted({1, *args.rows})]
    contenders = {name: pass_s(scorer, args.context, int(name), 0.02) for name in names}
    weight_bytes = sum(file.stat().st_size for file in Checkpoint(folder).weight_files)
    if args.device == "cpu" and args.dtype == "auto":  # else the files' size says nothing
        contenders["read"] = read_s(Cpu(args.threads).threads, weight_bytes)
    samples = interleave(contenders, args.runs)
    print_table(
        [f"rows after {args.context} tokens", "ms", "against 1 row"],
        [[name, milliseconds(samples[name]), ratio(samples[name], samples["1"])] for name in names],
    )
    if "read" in samples:
        bandwidth = spread([weight_bytes / seconds / 1e9 for seconds in samples["read"]])
        share = ratio(samples["read"], samples["1"])
        print(f"numpy reads memory at {bandwidth:.1f} GB/s; 1 row reads weights at {share} of that")
    report_blocks(scorer, args.runs)
    if args.prefill:
        report_prefill(scorer, args.prefill, args.prefill_runs)


def report_draft(args: argparse.Namespace) -> None:
    steps = {}
    for dtype in ("int8", "auto"):
        _, scorer = timed_load(args.draft, EngineOptions(args.device, dtype, args.threads))
        if args.prefill:
            report_prefill(scorer, args.prefill, args.prefill_runs)
        scorer.score([Job(0, 0, tokens(scorer, args.context), 0)])
        steps[dtype] = pass_s(scorer, args.context, 1, DRAFT_SAMPLE_S)
    samples = interleave(steps, args.runs)
    print_table(
        [f"draft step after {args.context} tokens", "ms"],
        [[dtype, milliseconds(seconds)] for dtype, seconds in samples.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="or none")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or none")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="auto", help="of the target")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--context", type=int, default=64, help="tokens before the timed rows")
    parser.add_argument("--rows", type=int, nargs="+", default=[2, 4, 5, 6, 7, 8, 12, 16, 64])
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--prefill", type=int, default=1000, help="tokens; 0 leaves it out")
    parser.add_argument("--prefill-runs", type=int, default=3)
    args = parser.parse_args()
    if min(args.context, args.runs, args.prefill_runs, *args.rows) < 1 or args.prefill < 0:
        parser.error("counts must be positive")
    print(hardware())
    try:
        if args.target != "none":
            report_target(args)
        if args.draft != "none":
            report_draft(args)
    except (SdcpError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
