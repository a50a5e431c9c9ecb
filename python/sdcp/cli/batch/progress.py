"""Shows how far a batch is, on stderr: a bar on a terminal, and otherwise a line now and then."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console

from sdcp.cli import output

_LINE_EVERY_S = 30.0


class Progress:
    """Counts a batch's lines. `earlier` of them were answered before this run."""

    def __init__(self, total: int, earlier: int) -> None:
        self.total, self.earlier = total, earlier
        self.succeeded, self.failed = earlier, 0
        self._tokens = 0
        self._began = self._shown_at = time.monotonic()
        self._warned_at = -_LINE_EVERY_S
        self._bar: progress.Progress | None = None

    @property
    def left(self) -> int:
        return self.total - self.succeeded - self.failed

    @contextmanager
    def running(self) -> Iterator[None]:
        """Starts the clock, and shows the bar if there is a terminal."""
        self._began = self._shown_at = time.monotonic()
        console = Console(stderr=True)
        if not (sys.stderr and sys.stderr.isatty() and console.is_interactive):
            yield
            return
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}"),
            console=console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=600,
        )
        self._bar.add_task("", total=self.total, completed=self.total - self.left)
        with self._bar:  # it keeps what else is written to stderr above itself
            yield

    def succeed(self, body: dict[str, Any]) -> None:
        self.succeeded += 1
        if isinstance(usage := body.get("usage"), dict):
            tokens = usage.get("completion_tokens", usage.get("output_tokens"))
            self._tokens += tokens if isinstance(tokens, int) else 0
        self._show()

    def fail(self, line: int, message: str) -> None:
        self.failed += 1
        output.note(f"line {line}: {message}")
        self._show()

    def warn(self, cause: str) -> None:
        if time.monotonic() - self._warned_at >= _LINE_EVERY_S:
            self._warned_at = time.monotonic()
            output.note(f"retrying: {cause}")

    def _show(self) -> None:
        done = self.total - self.left
        if self._bar is not None:
            text = f"{self.failed:,} failed, {self._rate()}"
            self._bar.update(self._bar.task_ids[0], completed=done, description=text)
        elif time.monotonic() - self._shown_at >= _LINE_EVERY_S:
            self._shown_at = time.monotonic()
            output.note(f"{done:,} of {self.total:,}, {self.failed:,} failed, {self._rate()}")

    def _rate(self) -> str:
        return f"{self._tokens / max(time.monotonic() - self._began, 1e-6):,.1f} tokens/s"

    def summary(self) -> str:
        text = f"{self.succeeded:,} of {self.total:,} succeeded"
        if self.earlier:
            text += f" ({self.earlier:,} in earlier runs)"
        text += f", {self.failed:,} failed"
        if self._tokens:
            text += f"; {self._tokens:,} tokens at {self._rate()}"
        if self.left:
            text += f"; {self.left:,} left, which the same command carries on with"
        return text
