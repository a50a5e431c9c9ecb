import asyncio
from dataclasses import replace

import pytest
import uvloop
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from sdcp.transport.base import Response
from sdcp.transport.h2.client import Http2Client
from sdcp.transport.h2.limits import Limits
from sdcp.transport.h2.server import serve
from tests.support.h2_peers import raw_client, stock_context
from tests.support.pki import Authority


def pytest_asyncio_loop_factories(config, item):
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "pki")


@pytest.fixture
def reissue(authority):
    """Rewrites a certificate of `authority` with other URI SANs, or so that it has expired."""

    def reissue(credentials, uris=None, expired=False):
        old = x509.load_pem_x509_certificate(credentials.cert.read_bytes())
        key = serialization.load_pem_private_key((authority.folder / "ca.key").read_bytes(), None)
        start = old.not_valid_before_utc
        end = start if expired else old.not_valid_after_utc
        new = x509.CertificateBuilder(old.issuer, old.subject, old.public_key(), 1, start, end)
        for extension in old.extensions:
            value = extension.value
            if uris and isinstance(value, x509.SubjectAlternativeName):
                value = x509.SubjectAlternativeName(map(x509.UniformResourceIdentifier, uris))
            new = new.add_extension(value, extension.critical)
        pem = new.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        credentials.cert.write_bytes(pem)
        return credentials

    return reissue


class Rig:
    """A verifier that echoes, except on the paths below, and a router that calls it."""

    def __init__(self, authority):
        self.authority = authority
        self.router = authority.credentials("router")
        self.client = Http2Client(self.router)
        self.requests, self.cancelled, self.release = [], 0, asyncio.Event()
        self.server = None

    async def start(self, prefix="", **limits):
        listener, self.uri, self.credentials = self.authority.endpoint("verifier", prefix)
        limits = replace(Limits(), **limits)
        self.server = await serve(self._handle, self.credentials, listener, limits)

    def post(self, path="echo", body=b"", **options):
        options = {"role": "verifier", "timeout_s": 20} | options
        return self.client.request("POST", f"{self.uri}/{path}", body=body, **options)

    def raw(self, context=None):
        return raw_client(self.uri, context or stock_context(self.authority.ca, self.router))

    @property
    def state(self):
        return self.server._state

    async def _handle(self, request):
        self.requests.append(request)
        if request.path == "raise":
            raise RuntimeError("a secret cause")
        if request.path == "cancel":
            raise asyncio.CancelledError
        if request.path == "large":
            return Response(200, {}, bytes(1 << 20))
        if request.path == "wait":
            try:
                await self.release.wait()
            except asyncio.CancelledError:
                self.cancelled += 1
                raise
        return Response(200, {"etag": '"1"'}, request.body)


@pytest.fixture
async def rig(authority):
    faults = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
    rig = Rig(authority)
    yield rig
    await rig.client.close()
    if rig.server:
        await rig.server.close()
        assert (rig.state.buffered_bytes, rig.state.tasks, rig.state.connections) == (
            0,
            set(),
            set(),
        )
    assert not faults
