"""What only a whole cluster shows: traces, renewal, its memory budget and its temporary folder."""

import asyncio
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import asynccontextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from sdcp.cluster import certificates
from sdcp.cluster.front import serve_api
from sdcp.cluster.local import LocalCluster
from sdcp.cluster.state import claim
from sdcp.config.settings import Settings, TraceSettings
from tests.cluster.test_certificates import clock
from tests.support.cache import until

TRACE, PARENT = "ab" * 16, "cd" * 8
BODY = {"prompt": "a private prompt", "max_tokens": 12, "ignore_eos": True, "temperature": 0}


@asynccontextmanager
async def served(target, **settings):
    settings = Settings(target=target, draft=(target,), always_speculate=True, **settings)
    async with LocalCluster(settings) as cluster:
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        api = asyncio.create_task(
            serve_api(cluster.router, [cluster.model], settings.api, listener)
        )
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
            yield cluster, http
        api.cancel()
        await asyncio.wait([api])


@pytest.fixture
def collector():
    """A receiver of OTLP over HTTP. Its `bodies` are what it was sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if self.path == "/v1/traces":
                server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


async def test_a_trace_runs_from_the_client_to_verifier_and_drafter_with_no_text(target, collector):
    trace = TraceSettings(f"http://127.0.0.1:{collector.server_port}")
    async with served(target, trace=trace) as (cluster, http):
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "order-17"}
        (await http.post("/v1/completions", json=BODY, headers=headers)).raise_for_status()
        await until(lambda: not cluster.router.generations)
    spans = {
        span.name: (resource.resource, span)
        for body in collector.bodies
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    }
    names = {PARENT: "client"} | {span.span_id.hex(): name for name, (_, span) in spans.items()}

    def attribute(holder, key):
        value = next(each.value for each in holder.attributes if each.key == key)
        return value.string_value or value.int_value

    assert {
        name: (attribute(resource, "service.name"), names[span.parent_span_id.hex()])
        for name, (resource, span) in spans.items()
    } == {
        "request": ("sdcp-router", "client"),
        "session": ("sdcp-router", "request"),
        "verify": ("sdcp-verifier", "session"),
        "draft": ("sdcp-drafter", "session"),
    }
    assert {(span.trace_id.hex(), span.status.code) for _, span in spans.values()} == {(TRACE, 0)}
    assert attribute(spans["request"][1], "sdcp.request_id") == "order-17"
    assert attribute(spans["verify"][1], "sdcp.output_tokens") == 12
    assert not any(b"private" in body for body in collector.bodies)


async def test_health_fails_while_a_certificate_is_expired_and_serve_renews_it(target, monkeypatch):
    monkeypatch.setattr(certificates, "_RENEW_S", 0.02)
    async with served(target) as (cluster, http):
        with clock(timedelta(days=366)):
            with monkeypatch.context() as patch:
                patch.setattr(certificates, "_is_due", lambda path: False)
                await until(lambda: cluster.router.health.trouble)
                assert "certificate" in (await http.get("/health")).text
            await until(lambda: cluster.router.ready(cluster.model.target))
            assert (await http.get("/health")).status_code == 200
            assert cluster.router.metrics.get_sample_value("sdcp_certificate_seconds_left") > 3e7


async def test_the_engines_together_keep_to_the_hosts_budget(target):
    async with served(target, verifiers=2, kv_memory_bytes=7 << 20) as (cluster, _):
        scorers = [role._runner.scorer for role in (*cluster.verifiers, *cluster.drafters)]
    assert [round(each.blocks * each.block_bytes / 2**20) for each in scorers] == [3, 3, 1]


def test_the_temporary_folder_of_a_killed_run_is_swept_and_a_live_ones_is_not(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    code = "import os; from sdcp.cluster.state import claim\nwith claim(None): os._exit(9)"
    subprocess.run([sys.executable, "-c", code], check=False)
    assert list(tmp_path.glob("*/pki/ca.key"))
    with claim(None) as first, claim(None) as second:
        assert set(tmp_path.iterdir()) == {first.folder, second.folder}
    assert not list(tmp_path.iterdir())
