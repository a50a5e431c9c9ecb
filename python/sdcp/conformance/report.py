"""Results as text and as JSON."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import typer

from sdcp.conformance.checks import Result
from sdcp.conformance.subject import Subject

_TOPICS = {
    "4.1": "contract",
    "4.2": "digest chain",
    "5.1": "transport",
    "5.2": "messages",
    "6.1": "opening and assignment",
    "6.2": "drafting",
    "6.3": "verification",
    "6.4": "acceptance rules",
    "6.5.1": "speculation limit",
    "6.5.2": "escalation",
    "6.6": "sampling policy",
    "6.7": "output",
    "6.8": "commit log",
    "6.9": "recovery",
    "7": "errors",
    "8": "operation",
    "9": "security",
}
_COLOURS = {"pass": "green", "fail": "red", "skip": "yellow"}


class Printer:
    """Prints one subject's results as they come."""

    def __init__(self, subject: Subject, *, to_stderr: bool) -> None:
        self._subject = subject
        self._print = partial(typer.echo, err=to_stderr)
        self._section: str | None = None

    def result(self, result: Result) -> None:
        if self._section is None:
            self._print(typer.style(f"{self._subject.role} {self._subject.uri}", bold=True))
        if result.section != self._section:
            self._section = result.section
            self._print(f"\nSection {result.section}: {_TOPICS[result.section]}")
        self._print(f"  {typer.style(result.outcome, fg=_COLOURS[result.outcome])}  {result.name}")
        if result.reason:  # it may quote the subject, which must not drive the terminal
            self._print(" " * 8 + "".join(c if c.isprintable() else "?" for c in result.reason))

    def summary(self, results: Sequence[Result]) -> None:
        counts = Counter(result.outcome for result in results)
        self._print(
            f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped\n"
        )


def as_json(runs: Sequence[tuple[Subject, Sequence[Result]]]) -> dict[str, object]:
    return {
        "version": 1,
        "passed": all(result.outcome != "fail" for _, results in runs for result in results),
        "subjects": [
            {
                "role": subject.role,
                "uri": subject.uri,
                "checks": [{"section": r.section, **r._asdict()} for r in results],
            }
            for subject, results in runs
        ],
    }
