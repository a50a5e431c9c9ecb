"""What the network tiers must allow for: races, long listings, slow links and keys that expire."""

import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sdcp.cache.options import CacheOptions
from sdcp.cache.refs import parse_path
from sdcp.cache.tiers.base import key
from sdcp.cache.tiers.disk import DiskBlobStore
from sdcp.cache.tiers.redis import RedisBlobStore
from sdcp.cache.tiers.s3 import S3BlobStore
from tests.support.cache import until

KEY = key(parse_path("scopes/a/target_kv"))


@pytest.fixture
def store(tmp_path, request):
    def store(**options):
        options = CacheOptions("https://cache.invalid", tmp_path, tmp_path, **options)
        url = options.s3_url or options.redis_url
        made = (S3BlobStore if options.s3_url else RedisBlobStore)(url, options)
        request.addfinalizer(made.close)
        return made

    return store


def content(store):
    return b"".join(map(bytes, store.read(KEY)))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["redis", "s3"])
def test_of_two_writers_that_both_found_nothing_the_first_wins(kind, store, request):
    options = request.getfixturevalue(kind).options
    for data in (b"first", b"second"):
        store(**options).write(KEY, b"", data, time.time() + 60)
    assert content(store(**options)) == b"first"


@pytest.mark.full
def test_an_expired_object_that_awaits_a_sweep_is_replaced(store, s3):
    brief = store(**s3.options, retention_s=1e-6)
    for data in (b"first", b"second"):
        brief.write(KEY, b"", data, 0)
    assert content(brief) == b"second"


@pytest.mark.full
def test_new_keys_for_s3_are_used_without_a_restart(store, s3, tmp_path):
    file = tmp_path / "credentials"
    file.write_text("[default]\naws_access_key_id = outdated\naws_secret_access_key = outdated\n")
    renewing = store(**s3.options | {"s3_credentials_file": file})
    with pytest.raises(Exception, match="403"):
        renewing.has([KEY])
    file.write_bytes(s3.options["s3_credentials_file"].read_bytes())
    assert renewing.has([KEY]) == [False]


def test_a_store_without_conditional_writes_gets_plain_ones(store, tmp_path):
    conditions = []

    class Store(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["content-length"]))
            conditions.append(self.headers["if-none-match"])
            self.send_response_only(501 if conditions[-1] else 200)
            self.send_header("etag", '"1"')
            self.end_headers()

    file = tmp_path / "credentials"
    file.write_text("[default]\naws_access_key_id = a\naws_secret_access_key = b\n")
    with HTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            plain = store(
                s3_url="s3://bucket",
                s3_endpoint=f"http://127.0.0.1:{server.server_port}",
                s3_region="us-east-1",
                s3_credentials_file=file,
            )
            for _ in range(2):
                plain.write(KEY, b"", b"data", 0)
        finally:
            server.shutdown()
    assert (conditions[0], conditions[-2:]) == ("*", [None, None])


def test_a_write_to_redis_has_as_long_as_any_transfer(store):
    def slow_link():
        with listener.accept()[0] as peer, peer.makefile("rb") as commands:
            while line := commands.readline():
                for _ in range(int(line[1:])):
                    size = int(commands.readline()[1:])
                    time.sleep(0.7 if size > 1 << 20 else 0)
                    commands.read(size + 2)
                peer.sendall(b"+OK\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=slow_link, daemon=True).start()
        url = f"redis://127.0.0.1:{listener.getsockname()[1]}"
        store(redis_url=url, tier_timeout_s=0.5).write(KEY, b"", bytes(16 << 20), time.time() + 60)


async def test_a_long_listing_holds_up_no_write_and_still_counts(new_host, monkeypatch):
    items, listed = DiskBlobStore.items, threading.Event()

    def slowly(store, folder):
        found = items(store, folder)
        listed.wait(30)
        return found

    monkeypatch.setattr(DiskBlobStore, "items", slowly)
    host = await new_host(disk_bytes=1 << 20, tier_timeout_s=0.5)
    try:
        await host.verifier.put(f"{host.uri}/scopes/a/target_kv", b"kv", 0)
        await until(lambda: not host.daemon.tier_stats()["disk"].queued_bytes)
        stats = host.daemon.tier_stats()["disk"]
        assert (stats.errors, stats.dropped_writes) == (0, 0)
    finally:
        listed.set()
    await host.router.delete(f"{host.uri}/scopes/b")
    assert host.daemon.tier_stats()["disk"].bytes == stats.written_bytes > 0
