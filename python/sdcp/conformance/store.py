"""The checker's use of the cache. The cache is not under test, so its failures are skips."""

import io

import cbor2

from sdcp.conformance.checks import Failed, Skipped
from sdcp.conformance.exchange import Actor, Message, Reply
from sdcp.transport.base import NoResponse
from sdcp.transport.uris import below

_COMMIT_KEYS = ("epoch", "round", "emitted", "committed", "digest")
_OCTETS = {"content-type": "application/octet-stream"}


async def call(
    actor: Actor, method: str, ref: str, body: bytes = b"", headers: dict[str, str] | None = None
) -> Reply:
    try:
        return await actor.send(
            "cache", method, ref, body, asked=f"{method} {ref}", headers=headers
        )
    except NoResponse as error:
        raise Skipped(f"the cache does not answer: {error}") from None


def _done(reply: Reply) -> Reply:
    if not reply.ok:
        raise Skipped(f"the cache refused: {reply}")
    return reply


async def put(actor: Actor, ref: str, data: bytes) -> str:
    _done(await call(actor, "PUT", ref, data, _OCTETS))
    return ref


async def put_tokens(actor: Actor, ref: str, tokens: list[int]) -> str:
    return await put(actor, ref, cbor2.dumps(tokens))


async def fetch(actor: Actor, ref: str, caches: tuple[str, ...]) -> bytes:
    """Follows a reference from the subject, but only into a cache that the user named."""
    if all(below(cache, ref) is None for cache in caches):
        raise Skipped(f"{ref} is in none of the caches given with --cache")
    reply = await call(actor, "GET", ref)
    if reply.status == 404:
        raise Failed(f"{ref} is not in the cache")
    return _done(reply).response.body


class Log:
    """A session's commit log, which the checker reads and writes over HTTP."""

    def __init__(self, router: Actor, ref: str) -> None:
        self.ref = ref
        self._router = router

    async def create(self) -> None:
        _done(await call(self._router, "PUT", self.ref, headers={"if-none-match": "*"}))

    async def delete(self) -> None:
        _done(await call(self._router, "DELETE", self.ref))

    async def data(self) -> bytes:
        return _done(await call(self._router, "GET", self.ref)).response.body

    async def append(self, writer: Actor, record: Message) -> None:
        etag = _done(await call(self._router, "GET", self.ref)).response.headers.get("etag", "")
        headers = {"if-match": etag, "content-type": "application/cbor-seq"}
        _done(await call(writer, "POST", self.ref, cbor2.dumps(record), headers))

    async def fence(self, epoch: int) -> None:
        await self.append(self._router, {"epoch": epoch})

    async def commits(self) -> list[Message]:
        """The log's commits. Another encoding skips the check, since the draft fixes none."""
        data = await self.data()
        stream = io.BytesIO(data)
        commits = []
        try:
            while stream.tell() < len(data):
                record = cbor2.load(stream)
                if record.keys() != {"epoch"}:
                    commits.append(commit_of(record))
        except (cbor2.CBORError, AttributeError, KeyError):
            keys = ", ".join(_COMMIT_KEYS)
            raise Skipped(f"the commit log is not a CBOR sequence of maps with {keys}") from None
        return commits


def commit_of(message: Message) -> Message:
    """The part of a verdict or a record that section 6.3 has the log keep."""
    return {key: message[key] for key in _COMMIT_KEYS}
