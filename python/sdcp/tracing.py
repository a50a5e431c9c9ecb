"""Spans for OpenTelemetry. They carry counts, identifiers and outcomes, and never any text.

`Tracer` and `Span` themselves record nothing. `cluster.otlp` has the ones that export.
"""

HEADER = "traceparent"

Attribute = str | int | bool


class Span:
    """One stretch of work."""

    context = ""  # the value of HEADER that makes this the parent of another's span

    def event(self, name: str) -> None:
        """Marks a moment."""

    def end(self, failed: bool = False, **attributes: Attribute) -> None:
        """Ends it. Call it once."""


class Tracer:
    """Starts a role's spans."""

    def start(self, name: str, parent: str, **attributes: Attribute) -> Span:
        """A span under `parent`, a value of HEADER. An empty or bad one begins a trace."""
        return NO_SPAN


NO_SPAN = Span()
NO_TRACER = Tracer()
