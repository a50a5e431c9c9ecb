"""Prometheus metrics of requests: counts of tokens, and the latencies that clients see."""

import time
from collections import Counter as Counts
from collections import deque
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from sdcp.frontend.completion import Delta
from sdcp.protocol.origins import Origin

_TOKEN_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_REQUEST_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOTALS = ("requests", "prompt_tokens", "output_tokens", *get_args(Origin), "rejected", "failed")
_RECENT_S, _RECENT_SAMPLES = 60.0, 4096


class Recent:
    """The last minute's samples of a latency, for the status route."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_RECENT_SAMPLES)

    def observe(self, now: float, seconds: float) -> None:
        self._samples.append((now, seconds))

    def quantiles(self) -> dict[str, float] | None:
        since = time.monotonic() - _RECENT_S
        if not (found := sorted(seconds for at, seconds in self._samples if at > since)):
            return None
        return {f"p{rank}": round(found[len(found) * rank // 100], 6) for rank in (50, 95)}


class RequestMetrics:
    """The metrics of all requests."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"sdcp_{name}", meaning, ["model", *labels], registry=registry)

        def timer(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            name = f"sdcp_{name}_seconds"
            return Histogram(name, meaning, ["model"], buckets=buckets, registry=registry)

        self.totals = Counts(dict.fromkeys(_TOTALS, 0))  # over all models, for the status route
        self.recent_first_token, self.recent_inter_token = Recent(), Recent()
        self.requests = counter("requests", "Requests admitted.")
        self.choices = counter("choices", "Choices that have ended.", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens admitted.")
        self.output_tokens = counter("generation_tokens", "Tokens delivered.", "origin")
        self.first_token = timer(
            "time_to_first_token", "From a request's arrival.", _REQUEST_BUCKETS_S
        )
        self.inter_token = timer(
            "inter_token_latency", "A round's time, shared among its tokens.", _TOKEN_BUCKETS_S
        )
        self.duration = timer(
            "e2e_request_latency", "From arrival to a choice's last token.", _REQUEST_BUCKETS_S
        )

    def admit(self, model: str, prompt_tokens: int) -> None:
        self.requests.labels(model).inc()
        self.prompt_tokens.labels(model).inc(prompt_tokens)
        self.totals.update(requests=1, prompt_tokens=prompt_tokens)


class Meter:
    """Records the tokens and latencies of one choice."""

    def __init__(self, metrics: RequestMetrics, model: str, arrived_at: float) -> None:
        self._metrics = metrics
        self._model = model
        self._arrived_at = arrived_at
        self._last_at: float | None = None
        self._inter_token = metrics.inter_token.labels(model)

    def take(self, delta: Delta) -> None:
        count, now = len(delta.token_ids), time.monotonic()
        if not count:
            return
        metrics = self._metrics
        if self._last_at is None:
            metrics.first_token.labels(self._model).observe(now - self._arrived_at)
            metrics.recent_first_token.observe(now, now - self._arrived_at)
        else:
            metrics.recent_inter_token.observe(now, (now - self._last_at) / count)
            for _ in range(count):
                self._inter_token.observe((now - self._last_at) / count)
        self._last_at = now
        metrics.totals.update(output_tokens=count, rejected=delta.rejected)
        metrics.totals.update(delta.origins or ())
        by_origin = Counts(delta.origins) if delta.origins else {"unknown": count}
        for origin, tokens in by_origin.items():
            metrics.output_tokens.labels(self._model, origin).inc(tokens)

    def finish(self, outcome: str) -> None:
        self._metrics.choices.labels(self._model, outcome).inc()
        self._metrics.totals["failed"] += outcome == "failed"
        if outcome in ("stop", "length"):
            self._metrics.duration.labels(self._model).observe(time.monotonic() - self._arrived_at)
