"""Picks a peer's settings by trial."""

from collections.abc import Callable, Mapping, Sequence

from bench.workload import Generate, overall_rate

Score = Callable[[Generate], float]  # tokens a second on a short trial


def decoding_rate(prompts: Sequence[list[int]], tokens: int, generate: Generate) -> float:
    """One stream's tokens a second over the answers to these prompts."""
    runs = [generate(prompt, tokens) for prompt in prompts]
    steady = [run.steady() for run in runs]
    return overall_rate(steady if any(run.decoded for run in steady) else runs)


def fastest(label: str, rates: Mapping[str, float]) -> str:
    """Prints the rate of each setting, and returns the best setting."""
    print(f"{label}, tokens/s by setting:")
    for setting, rate in rates.items():
        print(f"{rate:8.1f}  {setting}", flush=True)
    return max(rates, key=lambda setting: rates[setting])
