"""The figures that stages measure, the file through which they pass, and their tables."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.gpu.plan import ACCEPTANCE, Load, Plan
from bench.measure import print_table, spread


class Card(NamedTuple):
    """The device, and the bytes that a copy within it reads and writes a second."""

    title: str
    bytes_per_s: float

    def __str__(self) -> str:
        return f"{self.title}; a copy moves {self.bytes_per_s / 1e9:,.0f} GB/s"


class ServerFigures(NamedTuple):
    """What sdcp's metrics counted around a window, and the share of a core that the client took."""

    wall_s: float  # what the committed tokens take at the window's rate
    verifier_s: float  # in forward passes, as is the next
    drafter_s: float
    committed: float
    self_decoded: float
    proposals: float
    proposed: float
    first_accepted: float  # proposals whose first token was accepted
    client_share: float


class Sample(NamedTuple):
    """One run of a load. The first two figures are of the window in which all streams decode."""

    contender: str
    load: Load
    tokens_per_s: float
    context: float
    whole_tokens_per_s: float | None  # from the requests on; None if that includes compiling
    first_token_s: float  # of the median stream
    last_first_token_s: float
    checked: int
    wrong: int
    server: ServerFigures | None = None

    def __str__(self) -> str:
        fault = f", {self.wrong} of {self.checked} tokens WRONG" if self.wrong else ""
        return f"{self.load}: {self.tokens_per_s:,.1f} tokens/s{fault}"


def record(path: Path, figure: Card | Sample) -> None:
    """Prints and stores a figure at once, so that it outlives a stage that is cut short."""
    print(figure)
    with path.open("ab") as file:
        file.write(pickle.dumps(figure))


def recorded(path: Path) -> Iterator[Card | Sample]:
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def print_report(plan: Plan, card: Card, samples: Sequence[Sample]) -> None:
    lines: dict[tuple[Load, str], list[Sample]] = defaultdict(list)
    for sample in sorted(samples, key=lambda each: each.load):
        lines[sample.load, sample.contender].append(sample)
    print(f"\n{card}\nRandom bfloat16 weights in {plan.title}.")
    print("Decoding is the window in which all streams decode; the whole run includes prefill.")
    print("Bandwidth is the target's weights and KV, read once a step, as a share of the copy's.")
    header = ["streams x prompt", "contender", "decoding, tokens/s", "runs", "context", "bandwidth"]
    header += ["whole run, tokens/s", "first token, ms (last)", "wrong tokens"]
    print_table(header, [[*key, *_rates(plan, card, runs)] for key, runs in lines.items()])
    print_costs(lines)


def print_costs(lines: Mapping[tuple[Load, str], Sequence[Sample]]) -> None:
    served = {key: [run.server for run in runs if run.server] for key, runs in lines.items()}
    if any(served.values()):
        print(f"\nFrom sdcp's metrics. An acceptance of {ACCEPTANCE} is imposed.")
        print("A round gives each stream its next tokens. Forward passes are a share of its time.")
        header = ["streams x prompt", "contender", "round, ms", "verifier", "drafter"]
        header += ["tokens a round", "rounds drafted", "proposal", "acceptance (imposed)", "client"]
        rows = [[*key, *_costs(key[0], runs)] for key, runs in served.items() if runs]
        print_table(header, rows)


def _rates(plan: Plan, card: Card, runs: Sequence[Sample]) -> list[str]:
    streams = runs[0].load.streams
    read = median(
        plan.target.step_bytes(streams, run.context) * run.tokens_per_s / streams for run in runs
    )
    drafted = any(run.server and run.server.proposals for run in runs)
    whole = [run.whole_tokens_per_s for run in runs if run.whole_tokens_per_s]
    first_ms = 1e3 * median(run.first_token_s for run in runs)
    last_ms = 1e3 * median(run.last_first_token_s for run in runs)
    return [
        f"{spread([run.tokens_per_s for run in runs]):.0f}",
        f"{len(runs)}",
        f"{median(run.context for run in runs):.0f}",
        "" if drafted else f"{read / card.bytes_per_s:.0%}",
        f"{median(whole):.0f}" if whole else "",
        f"{first_ms:.0f} ({last_ms:.0f})",
        f"{sum(run.wrong for run in runs)} of {sum(run.checked for run in runs)}",
    ]


def _costs(load: Load, runs: Sequence[ServerFigures]) -> list[str]:
    total = ServerFigures(*map(sum, zip(*runs, strict=True)))
    rounds = total.proposals + total.self_decoded
    return [
        f"{1e3 * total.wall_s * load.streams / rounds:.2f}",
        f"{total.verifier_s / total.wall_s:.0%}",
        f"{total.drafter_s / total.wall_s:.0%}",
        f"{total.committed / rounds:.2f}",
        f"{total.proposals / rounds:.0%}",
        f"{total.proposed / total.proposals:.1f}" if total.proposals else "",
        f"{total.first_accepted / total.proposals:.2f}" if total.proposals else "",
        f"{max(run.client_share for run in runs):.0%}",
    ]
