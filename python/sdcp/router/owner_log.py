"""A session's owner log: what was asked for, and which router serves it now.

It lies in the log store beside the commit log, and holds only fences, each with an `x_owner`. The
router that wrote the last one owns the session. That only keeps routers from taking a session from
each other without end: what makes the output safe is the fence in the commit log.
"""

import asyncio
import hashlib
from typing import Any, NamedTuple, Self

import cbor2

from sdcp._native import wire
from sdcp.aio import backoff
from sdcp.cache.base import Append, CacheError, Conflict, Full, Missing, Unavailable
from sdcp.protocol import log
from sdcp.protocol.codes import Action
from sdcp.protocol.messages import Contract
from sdcp.protocol.policies import Updates
from sdcp.protocol.refs import session_url
from sdcp.router.request import NotReady, Request, Speculation, Target, UnknownSession
from sdcp.service.host import Host

# A log has format 1 if these are all of its session's options, and else 2, in the same layout.
# Routers that read only format 1 could give any other option to a verifier that skips it.
_FORMAT_1_OPTIONS = frozenset(
    ("presence_milli", "frequency_milli", "bias_tokens", "bias_milli", "logprobs", "grammar")
)
_FORMATS = (1, 2)
PART_BYTES = 512 << 10  # etcd takes 1.5 MiB in one request

# Other releases read a stored spec, so these keys never change, even if a field is renamed.
_REQUEST_KEYS = ("prompt", "max_tokens", "stop_tokens", "sampling", "options", "scope", "note")
_TARGET_KEYS = ("name", "tokenizer", "vocab", "context", "weights")
_SPECULATION_KEYS = ("drafters", "rule", "m_max", "ladder")


class Superseded(Exception):
    """Another router has taken the session over."""


class SessionSpec(NamedTuple):
    """What a session was asked for."""

    request: Request
    contract: Contract

    def encode(self) -> bytes:
        request, target, speculation = self.request, self.request.target, self.request.speculation
        stored = {key: getattr(request, key) for key in _REQUEST_KEYS}
        stored["target"] = {key: getattr(target, key) for key in _TARGET_KEYS}
        stored["speculation"] = {key: getattr(speculation, key) for key in _SPECULATION_KEYS}
        if request.priority:
            stored["priority"] = request.priority
        if request.prediction:
            stored["prediction"] = [*request.prediction]
        return cbor2.dumps({"request": stored, "contract": self.contract}, canonical=True)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        spec = cbor2.loads(data)
        stored = spec["request"]
        target = Target(**{key: stored["target"][key] for key in _TARGET_KEYS})
        wishes = {key: stored["speculation"][key] for key in _SPECULATION_KEYS}
        if wishes["drafters"] is not None:
            wishes["drafters"] = tuple(wishes["drafters"])
        if wishes["ladder"] is not None:
            wishes["ladder"] = tuple(map(Action, wishes["ladder"]))
        stored["stop_tokens"] = tuple(stored["stop_tokens"])
        fields = {key: stored[key] for key in _REQUEST_KEYS}
        fields["priority"] = stored.get("priority", 0)
        fields["prediction"] = stored.get("prediction", ())
        request = Request(target, speculation=Speculation(**wishes), **fields)
        return cls(request, spec["contract"])


def _format_of(spec: bytes) -> int:
    return 1 if _FORMAT_1_OPTIONS.issuperset(cbor2.loads(spec)["request"]["options"]) else 2


class OwnerLog:
    """One router's hold on one session. The log is named by scope, so no other key finds it."""

    def __init__(self, host: Host, session: bytes, scope: bytes, spec: bytes = b"") -> None:
        """Takes the encoded spec of a new session. Nothing is written before the first `record`."""
        name = hashlib.sha256(b"SDCP-OWNER-1" + scope + session).digest()[:16]
        self.ref = f"{session_url(host.cache.uri, name)}/log"
        self._host = host
        self._claim = host.entropy(8)
        self._writing = asyncio.Lock()
        self._spec = spec
        self._format = _format_of(spec) if spec else 1
        self._stored = 0  # bytes of the spec that the log holds
        self._epoch = 0
        self._etag: str | None = None  # None: the log must be read before the next append
        self.known = not spec  # a client may know of the session, and so has been promised it
        self._held = True  # False while the session is being taken from another router
        # The last owner's policies, which it can add to until the moment that it loses the session.
        self.inherited: Updates = []
        self.verifier: str | None = None  # where the last owner had it, as of `look_up`

    async def look_up(self) -> SessionSpec:
        """Reads the log of an existing session. The next `record` takes it over."""
        try:
            entries = await self._read()
        except Missing:
            raise UnknownSession from None
        except (CacheError, log.BrokenLog) as error:
            raise NotReady(f"the log store cannot be read: {error}") from None
        if entries and entries[-1]["format"] not in _FORMATS:
            raise NotReady(f"the session is in format {entries[-1]['format']}, not 1 or 2")
        if not entries or entries[-1]["to_come"]:
            raise UnknownSession
        self._spec = b"".join(entry["ticket"] for entry in entries)
        self._format = entries[-1]["format"]
        self._held, self.verifier = False, entries[-1]["verifier"]
        self._inherit(entries[-1])
        return SessionSpec.decode(self._spec)

    def _inherit(self, entry: dict[str, Any]) -> None:
        self.inherited = [(first, sampling) for first, sampling in entry["policies"]]

    async def record(self, verifier: str | None, policies: Updates, deadline: float) -> None:
        """Returns once the log ends with this. Raises Superseded, or CacheError at the deadline."""
        pauses = backoff()
        async with self._writing:
            while True:
                try:
                    if self._etag is None:
                        await self._catch_up()
                    while await self._append(verifier, policies):
                        pass
                    self.known = True
                    return
                except (Conflict, Missing, Unavailable) as error:
                    self._etag = None
                    if self._host.now() > deadline or (isinstance(error, Full) and not self.known):
                        raise
                    if isinstance(error, Unavailable):
                        await asyncio.sleep(next(pauses))

    async def _catch_up(self) -> None:
        if self._epoch == 0:
            self._epoch = 1  # if this call fails, the log may exist all the same
            self._stored, self._etag = 0, await self._host.cache.create_log(self.ref)
            return
        try:
            entries = await self._read()
        except Missing:  # never made, or the session has outlasted the store's retention
            self._epoch = 0
            raise
        if entries and not self._held:
            self._inherit(entries[-1])
        elif entries and entries[-1]["claim"] != self._claim:
            self._etag = None
            raise Superseded(f"the router {entries[-1]['router']} has taken the session over")

    async def _read(self) -> list[dict[str, Any]]:
        data, etag = await self._host.cache.read_log(self.ref)
        records = log.parse(data)
        entries = [cbor2.loads(record["x_owner"]) for record in records if "x_owner" in record]
        self._stored = sum(len(entry.get("ticket", b"")) for entry in entries)
        self._epoch, self._etag = records[-1]["epoch"] if records else 1, etag
        return entries

    async def _append(self, verifier: str | None, policies: Updates) -> int:
        """Appends one record, and returns how many bytes of the spec are still to be written."""
        assert self._etag is not None
        part = self._spec[self._stored : self._stored + PART_BYTES]
        to_come = len(self._spec) - self._stored - len(part)
        entry = {
            "verifier": verifier,
            "policies": policies if self._held else self.inherited,
            "format": self._format,
            "router": self._host.uri,
            "claim": self._claim,
            "ticket": part,  # the stored name of the spec
            "to_come": to_come,
        }
        record = {"epoch": self._epoch + 1, "x_owner": cbor2.dumps(entry, canonical=True)}
        append, self._etag = Append(self.ref, wire.encode(record), self._etag), None
        [result] = await self._host.cache.append([append])
        if isinstance(result, CacheError):
            raise result
        self._epoch, self._etag, self._held = self._epoch + 1, result, True
        self._stored += len(part)
        return to_come
