"""Picks a peer's settings by trial."""

from collections.abc import Mapping, Sequence

from bench.workload import Generate, overall_rate


def fastest(
    label: str, candidates: Mapping[str, Generate], prompts: Sequence[list[int]], tokens: int
) -> tuple[str, Generate]:
    runs = [{name: run(prompt, tokens) for name, run in candidates.items()} for prompt in prompts]
    rates = {name: overall_rate(trial[name] for trial in runs) for name in candidates}
    print(f"{label}, tokens/s by setting:", "; ".join(f"{n} {r:.1f}" for n, r in rates.items()))
    best = max(rates, key=lambda name: rates[name])
    return f"{label} ({best})", candidates[best]
