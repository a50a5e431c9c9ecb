"""HTTP/2 over mutual TLS from stock parts: httpx to ask, and h2 to answer."""

import asyncio
import ssl
from collections import defaultdict

import cbor2
import h2.config
import h2.connection
import h2.events
import httpx

MEDIA_TYPE = "application/sdcp+cbor"


def context(purpose, ca, cert, key):
    made = ssl.create_default_context(purpose, cafile=ca)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.verify_mode = ssl.CERT_REQUIRED
    made.load_cert_chain(cert, key)
    made.set_alpn_protocols(["h2"])
    return made


class Http:
    """A client and a server. What the server is sent goes to `inbox` as (path, message)."""

    def __init__(self, listener, uri, ca, cert, key):
        self.uri = uri
        self.inbox = asyncio.Queue()
        self.received = []  # every message, whether a request or a reply
        self._listener = listener
        self._files = (ca, cert, key)
        self._writers = []

    async def __aenter__(self):
        verify = context(ssl.Purpose.SERVER_AUTH, *self._files)
        self.client = httpx.AsyncClient(
            http1=False, http2=True, verify=verify, timeout=30, trust_env=False
        )
        tls = context(ssl.Purpose.CLIENT_AUTH, *self._files)
        self._server = await asyncio.start_server(self._serve, sock=self._listener, ssl=tls)
        return self

    async def __aexit__(self, *_):
        await self.client.aclose()
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def raw(self, method, url, content=b"", headers=None):
        response = await self.client.request(method, url, content=content, headers=headers)
        assert response.is_success, f"{method} {url}: {response.status_code} {response.text}"
        return response

    async def call(self, method, url, message=None):
        content = b"" if message is None else cbor2.dumps(message)
        response = await self.raw(method, url, content, {"content-type": MEDIA_TYPE})
        if response.status_code == 204:
            return None
        assert response.headers["content-type"] == MEDIA_TYPE
        self.received.append(cbor2.loads(response.content))
        return self.received[-1]

    async def _serve(self, reader, writer):
        self._writers.append(writer)
        config = h2.config.H2Configuration(client_side=False, header_encoding="ascii")
        connection = h2.connection.H2Connection(config)
        connection.initiate_connection()
        writer.write(connection.data_to_send())
        paths, bodies = {}, defaultdict(bytes)
        while data := await reader.read(65_536):
            for event in connection.receive_data(data):
                match event:
                    case h2.events.RequestReceived(stream_id=stream):
                        paths[stream] = dict(event.headers)[":path"]
                    case h2.events.DataReceived(stream_id=stream):
                        bodies[stream] += event.data
                        connection.acknowledge_received_data(event.flow_controlled_length, stream)
                    case h2.events.StreamEnded(stream_id=stream):
                        self.received.append(cbor2.loads(bodies.pop(stream)))
                        self.inbox.put_nowait((paths.pop(stream), self.received[-1]))
                        connection.send_headers(stream, [(":status", "204")], end_stream=True)
            writer.write(connection.data_to_send())
