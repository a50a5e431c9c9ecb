"""A running `sdcp serve`."""

import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from bench.client import complete, connect
from bench.launch import listening
from bench.workload import Run


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    state_dir: Path
    key: str = ""

    def complete(
        self,
        prompt: list[int],
        max_tokens: int,
        on_tokens: Callable[[int], None] = lambda count: None,
        sdcp: dict[str, object] | None = None,
        **members: object,
    ) -> Run:
        control = {"tokens": True, **(sdcp or {})}
        return complete(
            f"{self.url}/v1", prompt, max_tokens, on_tokens, self.key, sdcp=control, **members
        )

    def instances(self, role: str | None = None) -> list[dict[str, Any]]:
        listed = json.loads((self.state_dir / "cluster.json").read_text())["instances"]
        return [instance for instance in listed if role in (None, instance["role"])]

    def metrics(self, label: str = "role") -> dict[tuple[str, str], float]:
        with connect(self.key) as client:
            return parse_metrics(client.get(f"{self.url}/metrics").text, label)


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
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "sdcp.toml").write_text(f'{config}\n[log]\nlevel = "error"\n')
        command = [sys.executable, "-m", "sdcp", "serve", *flags]
        command += ["--state-dir", str(folder / "state"), "--config", str(folder / "sdcp.toml")]
        with listening("sdcp serve", command, environ) as (url, pid):
            yield Server(url, pid, folder / "state")
