"""Another host's daemon as a tier. It answers from its memory and disk, so nothing can loop."""

from collections.abc import Sequence

from sdcp.cache import files
from sdcp.cache.peers import Peers
from sdcp.cache.refs import Ref
from sdcp.cache.tiers import envelope


class PeerSource:
    def __init__(self, peers: Peers, uri: str) -> None:
        self._peers = peers
        self._uri = uri

    async def has(self, refs: Sequence[Ref]) -> list[bool]:
        return await self._peers.present([ref._replace(peer=self._uri) for ref in refs])

    async def load(self, ref: Ref, path: str, max_bytes: int) -> envelope.Label | None:
        body = await self._peers.fetch_as(ref._replace(peer=self._uri), envelope.MEDIA_TYPE)
        return await files.create(path, lambda: envelope.unpack(ref, [body], path, max_bytes))
