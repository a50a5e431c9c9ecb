import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from sdcp.cache.client import GrpcCache
from sdcp.cache.daemon import CacheDaemon, CacheOptions
from sdcp.cache.folders import default_shm_dir
from sdcp.transport.client import Http2Client
from sdcp.transport.server import serve
from tests.support.pki import Authority


class Host:
    """A daemon behind TLS, with a gRPC client and an HTTP client for each role."""

    def __init__(self, authority, stack, folder, shm_dir, peers, options):
        self._authority, self._stack = authority, stack
        self._listener, self.uri, self._credentials = authority.endpoint("cache", "/mlc")
        self._client = self._http_client(self._credentials)
        self._callers = {}
        self.options = CacheOptions(
            self.uri, folder / "log", folder / "run", shm_dir, peers=peers, **options
        )
        self.requests = []

    def _http_client(self, credentials):
        client = Http2Client(credentials)
        self._stack.push_async_callback(client.close)
        return client

    async def start(self):
        self.daemon = await CacheDaemon.start(self.options, self._client)
        self._stack.push_async_callback(self.daemon.close)

    async def open(self):
        await self.start()
        self.server = await serve(self._handle, self._credentials, self._listener)
        self._stack.push_async_callback(self.server.close)
        for role in ("router", "verifier", "drafter"):
            setattr(self, role, await self.connect(role))

    async def connect(self, role, **options):
        cache = await GrpcCache.connect(self.options.socket_dir, role, **options)
        self._stack.push_async_callback(cache.close)
        return cache

    async def _handle(self, request):
        self.requests.append(request)
        return await self.daemon.handle(request)

    def ref(self, name, session="s"):
        return f"{self.uri}/sessions/{session}/{name}".rstrip("/")

    async def http(self, role, method, name, body=b"", **headers):
        if role not in self._callers:
            self._callers[role] = self._http_client(self._authority.credentials(role))
        headers = {key.replace("_", "-"): value for key, value in headers.items()}
        return await self._callers[role].request(
            method, self.ref(name), role="cache", body=body, headers=headers, timeout_s=30
        )

    def files(self):
        return [path for path in self.options.shm_dir.rglob("*") if path.is_file()]


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("pki"))


@pytest.fixture
def shm_dir():
    with tempfile.TemporaryDirectory(prefix="sdcp-test-", dir=default_shm_dir()) as folder:
        yield Path(folder)


@pytest.fixture
async def stack(shm_dir):
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def new_host(authority, stack, shm_dir, tmp_path):
    async def new_host(name="home", peers=(), **options):
        host = Host(authority, stack, tmp_path / name, shm_dir / name[:20], peers, options)
        await host.open()
        return host

    return new_host


@pytest.fixture
async def home(new_host):
    return await new_host()


@pytest.fixture
async def away(new_host, home):
    """Another host, whose daemon forwards to `home`."""
    return await new_host("away", peers=(home.uri,))


@pytest.fixture(params=["local", "forwarded"])
async def near(request, new_host, home):
    """The host through which roles reach what `home` holds."""
    return home if request.param == "local" else await new_host("away", peers=(home.uri,))


@pytest.fixture
def mock_cache(authority, stack):
    async def mock_cache(handler):
        listener, uri, credentials = authority.endpoint("cache")
        server = await serve(handler, credentials, listener)
        stack.push_async_callback(server.close)
        return uri

    return mock_cache
