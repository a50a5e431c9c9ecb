"""A DNS server on loopback that gives SRV records, for hosts whose names all lead to 127.0.0.1."""

import asyncio
from contextlib import asynccontextmanager

from dns import asyncresolver, message, rcode, rrset

from sdcp.transport import discovery, uris
from sdcp.transport.bulk import client as bulk
from sdcp.transport.h2 import client
from sdcp.transport.h2.server import listen

DOMAIN = "pool.invalid"


class Names(asyncio.DatagramProtocol):
    def __init__(self):
        self.hosts = []
        self.failing = False
        self.questions = 0

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, data, sender):
        query = message.from_wire(data)
        reply, name = message.make_response(query), query.question[0].name
        if self.failing:
            reply.set_rcode(rcode.SERVFAIL)
        elif self.hosts and name.to_text() == f"_sdcp._tcp.{DOMAIN}.":
            records = [f"0 0 1 {host}." for host in self.hosts]
            reply.answer.append(rrset.from_text_list(name, 0, "IN", "SRV", records))
        else:
            reply.set_rcode(rcode.NXDOMAIN)
        self.questions += 1
        self._transport.sendto(reply.to_wire(), sender)


def named_endpoint(authority, role, label):
    """Like `Authority.endpoint`, and the pattern for it."""
    listener = listen("127.0.0.1", 0)
    place = f"{DOMAIN}:{listener.getsockname()[1]}"
    uri = f"https://{label}.{place}"
    return (listener, uri, authority.credentials(role, uri)), f"https://*.{place}"


@asynccontextmanager
async def serving_names(monkeypatch):
    loop = asyncio.get_running_loop()
    transport, server = await loop.create_datagram_endpoint(Names, ("127.0.0.1", 0))
    resolver = asyncresolver.Resolver(configure=False)
    resolver.port = transport.get_extra_info("sockname")[1]
    resolver.nameservers = ["127.0.0.1"]
    monkeypatch.setattr(asyncresolver, "default_resolver", resolver)
    monkeypatch.setattr(discovery, "_PERIOD_S", 0.05)
    for module in (client, bulk):
        monkeypatch.setattr(module, "address", lambda url: ("127.0.0.1", uris.address(url)[1]))
    try:
        yield server
    finally:
        transport.close()
