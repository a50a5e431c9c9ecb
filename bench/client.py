"""The streaming client through which every OpenAI-compatible server is timed, ours included."""

import itertools
import json
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import httpx

from bench.workload import Run
from sdcp.errors import SdcpError

_TIMEOUT_S = 900


def connect(key: str = "") -> httpx.Client:
    """A client that ignores proxies, and is cheap to make."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(headers=headers, timeout=_TIMEOUT_S, trust_env=False, verify=_authorities())


@cache
def _authorities() -> ssl.SSLContext:
    """The trusted certificates. Reading them takes as long as a round, so it is done once."""
    return httpx.create_ssl_context(trust_env=False)


def complete(
    url: str,
    prompt: list[int],
    max_tokens: int,
    on_tokens: Callable[[int], None] = lambda count: None,
    key: str = "",
    **members: object,
) -> Run:
    """Streams a completion, and calls `on_tokens` with the count so far at each delivery."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **members}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    try:
        with connect(key) as client:
            began = time.perf_counter()
            with client.stream("POST", f"{url}/completions", json=body) as response:
                if response.is_error:
                    raise SdcpError(f"it answered {response.status_code}: {response.read()!r}")
                return read_run(_events(response, began), on_tokens)
    except (httpx.TransportError, SdcpError) as error:
        raise SdcpError(f"{url}: {error}") from None


def _events(response: httpx.Response, began: float) -> Iterator[tuple[float, dict[str, Any]]]:
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield time.perf_counter() - began, json.loads(line[6:])


def read_run(
    events: Iterable[tuple[float, dict[str, Any]]],
    on_tokens: Callable[[int], None] = lambda count: None,
) -> Run:
    """Counts the tokens in a stream's events, each given with its time of arrival.

    sdcp lists them. From another server an event counts as one, unless it only ends the stream,
    and whatever more the final usage reports is shared out by the length of the events' text.
    """
    times_s: list[float] = []
    counts: list[int] = []
    lengths: list[int] = []
    usage = None
    for at_s, event in events:
        if "error" in event:
            raise SdcpError(f"it failed: {event['error']}")
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            text = choice.get("text") or ""
            closing = choice.get("finish_reason") and not text
            count = len(choice["sdcp"]["tokens"]) if "sdcp" in choice else int(not closing)
            if count:
                times_s.append(at_s)
                counts.append(count)
                lengths.append(len(text.encode()) or 1)
                on_tokens(sum(counts))
    if usage is None or not counts:
        raise SdcpError("it sent no tokens, or no usage to count them by")
    shares = _share_out(usage["completion_tokens"] - sum(counts), lengths)
    deliveries = [(at_s, n + more) for at_s, n, more in zip(times_s, counts, shares, strict=True)]
    return Run(deliveries, (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


def _share_out(amount: int, weights: Sequence[int]) -> list[int]:
    """Whole numbers in proportion to the weights, which add up to `amount`."""
    whole = sum(weights)
    edges = [round(amount * part / whole) for part in itertools.accumulate(weights, initial=0)]
    return [end - start for start, end in itertools.pairwise(edges)]
