"""A running `sdcp serve`, and a streaming client for it or any other OpenAI-compatible server."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.workload import Run
from sdcp.errors import SdcpError

_TIMEOUT_S = 900


def complete(
    url: str,
    prompt: list[int],
    max_tokens: int,
    on_tokens: Callable[[int], None] = lambda count: None,
    **members: object,
) -> Run:
    """Streams a completion. A server other than ours is taken to begin with a single token."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **members}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    deliveries: list[tuple[float, int]] = []
    total = None
    with httpx.Client(timeout=_TIMEOUT_S, trust_env=False) as client:
        began = time.perf_counter()
        with client.stream("POST", f"{url}/completions", json=body) as response:
            if response.is_error:
                raise SdcpError(f"{url} answered {response.status_code}: {response.read()!r}")
            for line in response.iter_lines():
                if not line.startswith("data: {"):
                    continue
                event = json.loads(line[6:])
                if "error" in event:
                    raise SdcpError(f"{url} failed: {event['error']}")
                total = (event.get("usage") or {}).get("completion_tokens", total)
                for choice in event["choices"]:
                    count = len(choice["sdcp"]["tokens"]) if "sdcp" in choice else 1
                    if count:
                        deliveries.append((time.perf_counter() - began, count))
                        on_tokens(sum(count for _, count in deliveries))
    if total is not None and len(deliveries) > 1:
        at_s, count = deliveries[-1]
        deliveries[-1] = (at_s, count + total - sum(count for _, count in deliveries))
    return Run(deliveries)


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    state_dir: Path

    def complete(
        self,
        prompt: list[int],
        max_tokens: int,
        on_tokens: Callable[[int], None] = lambda count: None,
        sdcp: dict[str, object] | None = None,
        **members: object,
    ) -> Run:
        control = {"tokens": True, **(sdcp or {})}
        return complete(f"{self.url}/v1", prompt, max_tokens, on_tokens, sdcp=control, **members)

    def instances(self, role: str | None = None) -> list[dict[str, Any]]:
        listed = json.loads((self.state_dir / "cluster.json").read_text())["instances"]
        return [instance for instance in listed if role in (None, instance["role"])]

    def metrics(self, label: str = "role") -> dict[tuple[str, str], float]:
        return parse_metrics(httpx.get(f"{self.url}/metrics", trust_env=False).text, label)


def parse_metrics(text: str, label: str = "role") -> dict[tuple[str, str], float]:
    """Sums by metric name and the value of one label."""
    sums: dict[tuple[str, str], float] = defaultdict(float)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            sums[sample.name, sample.labels.get(label, "")] += sample.value
    return sums


@contextmanager
def serve(flags: Sequence[str], config: str = "", code: Path | None = None) -> Iterator[Server]:
    """Runs `sdcp serve`, from the `sdcp` package in the folder `code` if one is given."""
    environ = None if code is None else os.environ | {"PYTHONPATH": str(code)}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "sdcp.toml").write_text(f'{config}\n[log]\nlevel = "error"\n')
        command = [sys.executable, "-m", "sdcp", "serve", *flags, "--port", str(port)]
        command += ["--state-dir", str(folder / "state"), "--config", str(folder / "sdcp.toml")]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environ) as process:
            try:
                server = Server(f"http://127.0.0.1:{port}", process.pid, folder / "state")
                while not _healthy(server.url):
                    if process.poll() is not None:
                        raise SdcpError("sdcp serve did not start")
                    time.sleep(0.2)
                yield server
            finally:
                process.terminate()


def _healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).status_code == 200
    return False
