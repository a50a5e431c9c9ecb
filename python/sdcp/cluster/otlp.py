"""Exports spans over OTLP/HTTP with the OpenTelemetry SDK, which is the `otlp` extra."""

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sdcp._native import __version__
from sdcp.tracing import HEADER, Attribute, Span, Tracer
from sdcp.transport.base import Identity

_TIMEOUT_S = 2
_PROPAGATOR = TraceContextTextMapPropagator()


class OtlpTracer(Tracer):
    """One instance's tracer. A thread exports in batches, and drops what it cannot deliver."""

    def __init__(self, identity: Identity, endpoint: str, share: float) -> None:
        names = {"service.name": f"sdcp-{identity.role}", "service.instance.id": identity.uri}
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(share), Resource.create(names), shutdown_on_exit=False
        )
        url = f"{endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
        exporter = OTLPSpanExporter(url, timeout=_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("sdcp", __version__)

    def start(self, name: str, parent: str, **attributes: Attribute) -> Span:
        context = _PROPAGATOR.extract({HEADER: parent}, Context())
        return _Span(self._tracer.start_span(name, context, attributes=_named(attributes)))

    def close(self) -> None:
        """Exports what is waiting. It blocks."""
        self._provider.shutdown()


class _Span(Span):
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, trace.set_span_in_context(span, Context()))
        self.context = carrier.get(HEADER, "")

    def event(self, name: str) -> None:
        self._span.add_event(name)

    def end(self, failed: bool = False, **attributes: Attribute) -> None:
        self._span.set_attributes(_named(attributes))
        if failed:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


def _named(attributes: dict[str, Attribute]) -> dict[str, Attribute]:
    return {f"sdcp.{name}": value for name, value in attributes.items()}
