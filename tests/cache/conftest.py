import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from sdcp.cache.client import GrpcCache
from sdcp.cache.daemon.main import CacheDaemon, CacheOptions
from sdcp.cache.folders import default_shm_dir
from sdcp.transport.h2.client import Http2Client
from sdcp.transport.h2.server import serve
from tests.support import servers
from tests.support.pki import Authority


class Host:
    """A daemon behind TLS, with a gRPC client and an HTTP client for each role."""

    def __init__(self, authority, stack, folder, shm_dir, peers, options):
        self._authority, self._stack = authority, stack
        self._listener, self.uri, self._credentials = authority.endpoint("cache", "/mlc")
        self._client = self._http_client(self._credentials)
        self._callers = {}
        self._extensions = options.pop("extensions", True)
        self.options = CacheOptions(
            self.uri, folder / "log", folder / "run", shm_dir, peers=peers, **options
        )
        self.requests = []

    def _http_client(self, credentials):
        client = Http2Client(credentials)
        self._stack.push_async_callback(client.close)
        return client

    async def start(self):
        self.daemon = await CacheDaemon.start(self.options, self._client, self._extensions)
        self._stack.push_async_callback(self.daemon.close)

    async def restart(self, extensions=True, **options):
        await self.daemon.close()
        self.options, self._extensions = replace(self.options, **options), extensions
        await self.start()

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
        headers = {key.replace("_", "-"): value for key, value in headers.items()}
        return await self.request(role, method, self.ref(name), body, headers)

    async def request(self, role, method, url, body, headers):
        if role not in self._callers:
            self._callers[role] = self._http_client(self._authority.credentials(role))
        return await self._callers[role].request(
            method, url, role="cache", body=body, headers=headers, timeout_s=30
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
def host_options():
    """The defaults of every host in a test."""
    return {}


@pytest.fixture
def new_host(authority, stack, shm_dir, tmp_path, host_options):
    async def new_host(name="home", peers=(), **options):
        options = {**host_options, **options}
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


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Gives a module its one running server of each kind, revived if a test has killed it."""
    started = {}

    def server(kind):
        if kind not in started:
            started[kind] = kind(tmp_path_factory.mktemp(kind.__name__))
        started[kind].start()
        return started[kind]

    yield server
    for each in started.values():
        each.kill()


@pytest.fixture
def etcd(server):
    return server(servers.Etcd)


@pytest.fixture
def redis(server):
    redis = server(servers.Valkey)
    with redis.client() as client:
        client.flushall()
    return redis


@pytest.fixture
def s3(server):
    s3 = server(servers.S3)
    for meta in s3.client().list("kv").collect():
        s3.client().delete(meta["path"])
    return s3
