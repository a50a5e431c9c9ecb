"""The measures of `bench.e2e` and `bench.rounds`, for this code beside the latest release.

python -m bench.release [--runs 5] [--seconds 5] [--prompts FILE]

The release is built from the git history on first use.
"""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench import e2e, rounds, served
from bench.free_model import write_model
from bench.measure import hardware, print_table, ratio, spread
from bench.workload import Generate, load_prompts, parser, run_main
from sdcp.models import Tokenizer, locate
from tests.release import previous

_SESSIONS = 256


def _together(
    versions: dict[str, Path | None], folder: Path, flags: list[str], runs: int, seconds: float
) -> dict[str, list[tuple[float, float]]]:
    """Samples of `bench.rounds` with both clusters running at once, started in either order.

    A shared machine's speed drifts by more, from one sample to the next, than releases differ.
    """
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in versions}
    for run in range(runs):
        names = list(versions)[:: -1 if run % 2 else 1]
        with ExitStack() as stack:
            clusters = [rounds.cluster(folder, flags, _SESSIONS, versions[name]) for name in names]
            rates = rounds.rates([*map(stack.enter_context, clusters)], seconds)
        for name, pair in zip(names, rates, strict=True):
            samples[name].append(pair)
    return samples


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--runs", type=int, default=5, help="pairs of bench.rounds samples")
    arguments.add_argument("--seconds", type=float, default=5)
    options = arguments.parse_args()
    release = previous.RELEASES[-1]
    versions = {"this code": None, release: previous.installed(release)}
    figures: dict[str, dict[str, list[float]]] = {}
    print(hardware())

    tokenizer = Tokenizer.load(locate(options.target))
    prompts = load_prompts(options.prompts, options.per_category, tokenizer)
    with ExitStack() as servers:
        contenders: dict[str, Generate] = {}
        for name, code in versions.items():
            flags = ["--target", options.target, "--draft", options.draft]
            server = servers.enter_context(served.serve(flags, code=code))
            contenders[name] = server.complete
            contenders[f"{name}, no drafter"] = partial(server.complete, sdcp={"drafters": []})
        results = e2e.measure(contenders, prompts, options.tokens)
    for suffix in ("", ", no drafter"):
        figures[f"e2e, tokens/s{suffix}"] = {
            name: [runs[name + suffix].tokens_per_s for _, runs in results] for name in versions
        }

    with tempfile.TemporaryDirectory() as temporary:
        write_model(Path(temporary))
        for label, flags in (("draft's messages", ["--no-extensions"]), ("extensions", [])):
            samples = _together(versions, Path(temporary), flags, options.runs, options.seconds)
            for column, unit in enumerate(("a CPU-second", "a second")):
                figures[f"rounds {unit}, {label}"] = {
                    name: [each[column] for each in runs] for name, runs in samples.items()
                }
    print_table(
        ["measure", *versions, "ratio within pairs"],
        (
            [label, *(f"{spread(each):,.1f}" for each in pair.values()), ratio(*pair.values())]
            for label, pair in figures.items()
        ),
    )


if __name__ == "__main__":
    run_main(main)
