"""More hosts for a Rig, each with a cache daemon of its own."""

from sdcp.cache.daemon.main import CacheDaemon, CacheOptions
from sdcp.transport.h2.client import Http2Client
from sdcp.transport.h2.server import serve
from tests.support.rig import Node


async def add_daemon(rig, name, extensions=True, **options):
    """The roles that the rig starts from now on use this daemon."""
    listener, uri, credentials = rig.authority.endpoint("cache")
    node = Node(uri)
    rig.nodes.append(node)
    rig.folder /= name
    client = Http2Client(credentials)
    node.stack.push_async_callback(client.close)
    options = CacheOptions(uri, rig.folder / "logs", rig.folder / "sockets", **options)
    node.role = await CacheDaemon.start(options, client, extensions)
    node.stack.push_async_callback(node.role.close)
    node.stack.push_async_callback((await serve(node.handle, credentials, listener)).close)
    return node
