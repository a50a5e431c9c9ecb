"""etcd's quota, large logs, dead connections and renewed certificates."""

import asyncio
import json
import os
from urllib.parse import urlsplit

import grpc
import pytest

from sdcp.cache import etcd_pb2 as pb
from sdcp.cache.base import Append, Unavailable
from sdcp.cache.logstore.etcd import logs
from sdcp.cache.logstore.etcd.client import Etcd
from sdcp.errors import SdcpError
from tests.support import servers
from tests.support.cache import append, commit, fence, until
from tests.support.pki import Authority
from tests.support.volumes import SecretVolume

full = pytest.mark.full


async def test_a_member_that_is_behind_with_its_work_is_asked_again(new_host, stack):
    refusals = ["etcdserver: too many requests"] * 2

    async def txn(_, context):
        if refusals:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, refusals.pop())
        done = pb.Outcome(txn=pb.TxnOutcome(succeeded=True))
        return pb.TxnOutcome(outcomes=[done]).SerializeToString()

    async def nothing(*_):
        return b""

    methods = {"Txn": txn, "Range": nothing}
    handlers = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
    mock = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("etcdserverpb.KV", handlers)]
    )
    port = mock.add_insecure_port("127.0.0.1:0")
    await mock.start()
    stack.push_async_callback(mock.stop, None)
    host = await new_host(etcd_endpoints=(f"http://127.0.0.1:{port}",))
    await host.router.create_log(host.ref("log"))
    assert not refusals


async def test_a_key_that_does_not_fit_is_named_at_the_start(new_host, authority):
    cert, key = authority.credentials("cache").cert, authority.credentials("cache").key
    with pytest.raises(SdcpError, match=f"{key.name} is not the key of"):
        await new_host(etcd_endpoints=("https://127.0.0.1:1",), etcd_cert=cert, etcd_key=key)


@full
async def test_a_full_etcd_names_the_remedy_and_can_still_be_read(new_host, tmp_path, stack):
    etcd = stack.enter_context(servers.Etcd(tmp_path / "etcd", f"--quota-backend-bytes={2 << 20}"))
    host = await new_host(**etcd.fresh_options())
    ref, small = host.ref("log"), host.ref("log", "small")
    etag, small_etag = await host.router.create_log(ref), await host.router.create_log(small)
    with pytest.raises(Unavailable, match=r"space exceeded.*alarm disarm"):
        for number in range(1, 200):
            record = commit(1, number, emitted=[70_000] * 40_000)
            etag = await append(host.verifier, ref, record, etag)
            await asyncio.sleep(0.02)  # etcd measures its file ten times a second
    assert await host.router.read_log(small) == (b"", small_etag)


@full
async def test_the_alarm_stops_writes_though_they_are_nested(new_host, etcd):
    def alarm(action):
        body = {"action": action, "alarm": "NOSPACE", "memberID": 1}
        etcd.request(0, "POST", "/v3/maintenance/alarm", json.dumps(body))

    host = await new_host(**etcd.fresh_options())
    ref = host.ref("log")
    etag = await host.router.create_log(ref)
    alarm("ACTIVATE")
    try:
        with pytest.raises(Unavailable, match="space exceeded"):
            await append(host.router, ref, fence(1), etag)
    finally:
        alarm("DEACTIVATE")
    await append(host.router, ref, fence(1), etag)


@full
async def test_a_long_log_is_read_in_pages_as_of_one_moment(new_host, etcd, monkeypatch):
    host = await new_host(**etcd.fresh_options())
    ref, records = host.ref("log"), [commit(1, number) for number in range(1, 11)]
    etag = await host.router.create_log(ref)
    for record in records:
        etag = await append(host.verifier, ref, record, etag)
    call, pages = Etcd._call, []

    async def delete_after_a_page(client, method, request):
        answer = await call(client, method, request)
        if method == "Range" and b"/records/" in request:
            pages.append(len(pb.Ranged.FromString(answer[0]).pairs))
            await host.router.delete(ref)
        return answer

    monkeypatch.setattr(logs, "_RECORDS_PAGE", 4)
    monkeypatch.setattr(Etcd, "_call", delete_after_a_page)
    assert await host.router.read_log(ref) == (b"".join(records), etag)
    assert pages == [4, 4, 2]


@full
async def test_more_writes_than_one_transaction_takes(new_host, etcd):
    host = await new_host(**etcd.fresh_options())
    refs = [host.ref("log", f"s{number}") for number in range(300)]
    etags = await asyncio.gather(*map(host.router.create_log, refs))
    record = commit(1, emitted=[70_000] * 3000)  # 128 of them are over etcd's 1.5 MiB
    appends = [Append(ref, record, etag) for ref, etag in zip(refs, etags, strict=True)]
    assert {type(result) for result in await host.verifier.append(appends)} == {str}


class Balancer:
    """One address before a member. It can forget its connections without closing them."""

    async def start(self, etcd, stack):
        self._member = urlsplit(etcd.options["etcd_endpoints"][0])
        self.writers, self.forgotten = [], set()
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        stack.callback(lambda: [each.close() for each in (server, *self.writers)])
        return (f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}",)

    async def _relay(self, reader, writer):
        back = await asyncio.open_connection(self._member.hostname, self._member.port)
        self.writers += [writer, back[1]]

        async def copy(source, sink):
            while data := await source.read(1 << 16):
                if sink not in self.forgotten:
                    sink.write(data)
            sink.close()

        await asyncio.gather(copy(reader, back[1]), copy(back[0], writer), return_exceptions=True)


@full
async def test_a_connection_that_has_gone_silent_is_replaced(new_host, etcd, stack):
    balancer = Balancer()
    options = {"etcd_endpoints": await balancer.start(etcd, stack), "etcd_timeout_s": 4}
    host = await new_host(**etcd.fresh_options() | options)
    etag = await host.router.create_log(host.ref("log"))
    balancer.forgotten.update(balancer.writers)
    await append(host.router, host.ref("log"), fence(1), etag)


@full
async def test_certificates_are_renewed_under_load(new_host, etcd, tmp_path, caplog):
    stranger = Authority(tmp_path / "other")
    volume = SecretVolume(tmp_path / "volume", stranger.credentials("cache"))
    files = volume.credentials
    options = {"etcd_ca": files.ca, "etcd_cert": files.cert, "etcd_key": files.key}
    host = await new_host(**etcd.fresh_options() | options, etcd_timeout_s=3)
    ref, records = host.ref("log"), []
    with pytest.raises(Unavailable):
        await host.router.create_log(ref)
    volume.update(etcd.authority.credentials("cache"), [stranger, etcd.authority])

    async def write(etag):
        while len(records) < 60:
            record = commit(1, len(records) + 1)
            etag = await append(host.verifier, ref, record, etag)
            records.append(record)

    async with asyncio.TaskGroup() as group:
        group.create_task(write(await host.router.create_log(ref)))
        await until(lambda: len(records) >= 10)
        os.replace(etcd.authority.credentials("cache").key, files.key.resolve())
        await until(lambda: "is not the key of" in caplog.text)
        volume.update(etcd.authority.credentials("cache"), [etcd.authority])
    assert (await host.router.read_log(ref)).records == b"".join(records)
