"""Peers driven frame by frame, for conduct that our own client and server never show."""

import asyncio
import ssl
from contextlib import asynccontextmanager

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import ResponseReceived

from sdcp.transport.uris import address


def stock_context(ca, credentials=None, alpn="h2", side=ssl.PROTOCOL_TLS_CLIENT):
    """As strict as the default context of Python 3.13."""
    context = ssl.SSLContext(side)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(ca)
    context.set_alpn_protocols([alpn])
    if credentials:
        context.load_cert_chain(credentials.cert, credentials.key)
    return context


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


class RawPeer:
    def __init__(self, reader, writer, client_side):
        self.reader, self.writer = reader, writer
        self.h2 = H2Connection(H2Configuration(client_side, header_encoding="utf-8"))
        self.h2.initiate_connection()
        self._events = []

    def flush(self, extra=b""):
        self.writer.write(self.h2.data_to_send() + extra)

    def begin(self, path, end=True, headers=(), method="POST"):
        stream = self.h2.get_next_available_stream_id()
        fields = {":method": method, ":scheme": "https", ":authority": "test", ":path": path}
        self.h2.send_headers(stream, [*fields.items(), *headers], end_stream=end)
        return stream

    async def next(self, kind):
        """The next event of a kind, or None if the connection ends first."""
        async with asyncio.timeout(20):
            while True:
                while self._events:
                    if isinstance(event := self._events.pop(0), kind):
                        return event
                self.flush()
                try:
                    data = await self.reader.read(1 << 16)
                except OSError:
                    return None
                if not data:
                    return None
                self._events += self.h2.receive_data(data)

    async def status(self):
        event = await self.next(ResponseReceived)
        return event and int(dict(event.headers)[":status"])


@asynccontextmanager
async def raw_client(uri, context):
    reader, writer = await asyncio.open_connection(*address(uri), ssl=context)
    try:
        yield RawPeer(reader, writer, client_side=True)
    finally:
        writer.transport.abort()


@asynccontextmanager
async def raw_server(listener, context):
    """Gives a queue of the peers that connect."""
    peers, writers = asyncio.Queue(), []

    def connected(reader, writer):
        writers.append(writer)
        peers.put_nowait(RawPeer(reader, writer, client_side=False))

    server = await asyncio.start_server(connected, sock=listener, ssl=context)
    try:
        yield peers
    finally:
        server.close()
        for writer in writers:
            writer.transport.abort()
