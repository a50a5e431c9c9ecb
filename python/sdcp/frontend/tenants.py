"""The holders of API keys: what each is using, and whether it may have more."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge

from sdcp.errors import SdcpError
from sdcp.frontend.keys import Key, read_keys, unnamed
from sdcp.frontend.params import BadParameter
from sdcp.router.request import OPEN_SCOPE, Overloaded
from sdcp.service.rate import TokenBucket
from sdcp.transport.tls.renewal import Renewed

_ANONYMOUS = Key("", "")


class OverLimit(Overloaded):
    """A key has reached one of its limits, or its share."""

    def __init__(self, message: str, retry_after_s: float = 1) -> None:
        super().__init__(message)
        self.retry_after_s = math.ceil(retry_after_s)


class Tenant:
    """One name's key and usage. It outlasts changes to the key."""

    def __init__(self, key: Key, now: float) -> None:
        self.key = _ANONYMOUS
        self.sessions = 0
        self.tokens: TokenBucket | None = None
        self._scope: bytes | None = OPEN_SCOPE
        self.take_key(key, now)

    def take_key(self, key: Key, now: float) -> None:
        if key.secret != self.key.secret:
            self._scope = None
        if (rate := key.tokens_per_minute) != self.key.tokens_per_minute:
            self.tokens = None if rate is None else TokenBucket(rate / 60, now, burst_s=60)
        self.key = key

    @property
    def scope(self) -> bytes:
        """Its cache scope, the same on every router. The hash is slow, as drafters see it."""
        if self._scope is None:
            secret = self.key.secret.encode()
            self._scope = hashlib.scrypt(
                secret, salt=b"SDCP-SCOPE-1", n=1 << 12, r=8, p=1, dklen=16
            )
        return self._scope


class Caller(NamedTuple):
    """Who has sent a request, and how it is known in logs and traces."""

    tenant: Tenant
    request_id: str = ""
    trace: str = ""


class Tenants:
    """Finds a key's tenant, and admits its sessions.

    Half of `max_sessions` is kept in equal parts for the keys, and the rest goes to whoever asks.
    """

    def __init__(
        self,
        registry: CollectorRegistry,
        max_sessions: int,
        secrets: Sequence[str] = (),
        keys_file: Path | None = None,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self.need_keys = bool(secrets) or keys_file is not None
        self.anonymous = Tenant(_ANONYMOUS, now())
        self._max_sessions = max_sessions
        self._now = now
        self._busy: set[Tenant] = set()
        self._named: dict[str, Tenant] = {}

        def load(_previous: object) -> dict[bytes, Tenant]:
            keys = unnamed(secrets)
            return self._index(keys if keys_file is None else read_keys(keys_file, keys))

        self._by_digest = Renewed([keys_file], load)
        self._by_digest.current()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"sdcp_key_{name}", meaning, ["key", *labels], registry=registry)

        self._requests = counter("requests", "Requests admitted, by key.")
        self._tokens = counter("tokens", "Tokens of prompts and of output, by key.", "kind")
        self._refusals = counter("refusals", "Requests past a key's limit or share.", "limit")
        self._sessions = Gauge("sdcp_key_sessions", "Sessions, by key.", ["key"], registry=registry)

    def _index(self, keys: Sequence[Key]) -> dict[bytes, Tenant]:
        before = {tenant.key.name: tenant for tenant in self._busy} | self._named
        self._named = {key.name: before.get(key.name) or Tenant(key, self._now()) for key in keys}
        for key in keys:
            self._named[key.name].take_key(key, self._now())
        return {_digest(key.secret): self._named[key.name] for key in keys}

    def find(self, secret: str) -> Tenant | None:
        """Looks a key up by its hash, so that the time taken says nothing of any real one."""
        return self._by_digest.current().get(_digest(secret))

    def check_rate(self, tenant: Tenant) -> None:
        """Raises OverLimit while a tenant is in debt for tokens."""
        if tenant.tokens is not None and (wait_s := tenant.tokens.spend(0, self._now())):
            limit = f"{tenant.key.tokens_per_minute} tokens a minute"
            raise self._refuse(tenant, "tokens", f"this key is past its limit of {limit}", wait_s)

    @contextmanager
    def holding(self, tenant: Tenant, sessions: int, replaced: int = 0) -> Iterator[None]:
        """Counts sessions against a tenant, which is about to lose `replaced` of those it has."""
        if sessions > replaced:
            self._check_sessions(tenant, sessions - replaced)
        self._count(tenant, sessions)
        try:
            yield
        finally:
            self._count(tenant, -sessions)

    @contextmanager
    def starting(self, tenant: Tenant, prompt_tokens: int) -> Iterator[None]:
        """Charges for a prompt at once, or a burst would pass, and refunds a failed start."""
        self.check_rate(tenant)
        self._spend(tenant, prompt_tokens)
        try:
            yield
        except SdcpError:
            self._spend(tenant, -prompt_tokens)
            raise
        self._requests.labels(tenant.key.name).inc()
        self._tokens.labels(tenant.key.name, "prompt").inc(prompt_tokens)

    def charge_output(self, tenant: Tenant, tokens: int) -> None:
        self._tokens.labels(tenant.key.name, "output").inc(tokens)
        self._spend(tenant, tokens)

    def _spend(self, tenant: Tenant, tokens: int) -> None:
        if tenant.tokens is not None:
            tenant.tokens.spend(tokens, self._now())

    def _count(self, tenant: Tenant, sessions: int) -> None:
        tenant.sessions += sessions
        (self._busy.add if tenant.sessions else self._busy.discard)(tenant)
        self._sessions.labels(tenant.key.name).inc(sessions)

    def _check_sessions(self, tenant: Tenant, more: int) -> None:
        wanted = tenant.sessions + more
        if (limit := tenant.key.max_sessions) is not None and wanted > limit:
            if more > limit:
                raise BadParameter("n", f"times the number of prompts may be at most {limit}")
            raise self._refuse(tenant, "sessions", f"this key is at its limit of {limit} sessions")
        if (others := len(self._named) - 1) < 1:
            return
        part = max(1, self._max_sessions // (2 * (others + 1)))
        taken = sum(min(part, each.sessions) for each in self._busy if each is not tenant)
        kept = max(0, min(others * part, self._max_sessions // 2) - taken)
        in_all = sum(each.sessions for each in self._busy) + more
        # A request that is alone on the server may be as large as any.
        if wanted > part and in_all > max(more, self._max_sessions - kept):
            raise self._refuse(tenant, "share", "this key has its share of the server's sessions")

    def _refuse(self, tenant: Tenant, limit: str, message: str, wait_s: float = 1) -> OverLimit:
        self._refusals.labels(tenant.key.name, limit).inc()
        return OverLimit(message, wait_s)


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
