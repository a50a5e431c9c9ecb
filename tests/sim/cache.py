"""One cache for all roles: the real log store, with its database in memory, and plain objects."""

import os
from collections import deque

from sdcp.cache.base import CacheError, Conflict, Denied, Full, Missing, Unavailable
from sdcp.cache.daemon import permissions
from sdcp.cache.daemon.logs import Logs
from sdcp.cache.logstore.embedded import EmbeddedLogs
from sdcp.cache.logstore.log_file import LogFile
from sdcp.cache.refs import LOG, Resolver
from sdcp.transport.base import NoResponse

NAME = "cache"
URI = f"https://{NAME}"
_CALL_S = 30.0
_FILES = 256


class _InMemory:
    def touch(self, mode):
        pass

    def __fspath__(self):
        return ":memory:"


class Store:
    """What outlives the calls. Logs also outlive a crash of the cache."""

    def __init__(self, log_bytes):
        self.resolve = Resolver(URI, ()).resolve
        self.file = LogFile(_InMemory(), log_bytes)
        self.logs = Logs(EmbeddedLogs(self.file), None, self.resolve, replicated=True)
        self.objects = {}  # bytes and their writer's role, by reference
        self.undeleted = {}  # objects of sessions that nobody has asked to delete, and whose
        self.draining = False
        self.full = False  # whatever its budget says
        self._files = deque()

    def check_room(self):
        if self.full:
            raise Full("the log store is full")
        self.file.check_budget()

    def as_file(self, data):
        """The path lasts long enough to be opened."""
        if len(self._files) >= _FILES:
            os.close(self._files.popleft())
        self._files.append(os.memfd_create("object"))
        os.write(self._files[-1], data)
        return f"/proc/self/fd/{self._files[-1]}"

    def close(self):
        self.file.close()
        while self._files:
            os.close(self._files.pop())


class CacheClient:
    """Implements `Cache` for one process. A call that its caller has left may still take effect."""

    uri = URI
    mbps = None

    def __init__(self, network, store, process, witness):
        self._network = network
        self._store = store
        self._process = process
        self._role = process.identity.role
        self._caller = permissions.Caller(*process.identity)
        self._witness = witness

    @property
    def draining(self):
        return self._store.draining

    async def _call(self, what, work):
        async def serve(_server):
            try:
                return await work()
            except CacheError as error:
                return error

        what = what.replace(f"{URI}/", "")
        try:
            return await self._network.call(self._process, NAME, what, serve, _CALL_S, False)
        except NoResponse as error:
            raise Unavailable(str(error)) from None

    def _find(self, ref):
        return self._store.resolve(ref), *self._store.objects.get(ref, (None, None))

    async def put(self, ref, data, lease_ms):
        data = bytes(data)

        async def work():
            place, held, writer = self._find(ref)
            permissions.check_write(self._caller, place, writer)
            if held not in (None, data) and not place.shared:
                raise Conflict(f"{ref} exists with other content")
            self._store.objects.setdefault(ref, (data, self._caller))

        if "/sessions/" in ref:
            self._store.undeleted[ref] = self._process
        await self._call(f"put {ref}", work)

    async def get(self, ref):
        async def work():
            place, held, writer = self._find(ref)
            permissions.check_read(self._caller, place, writer)
            if held is None:
                raise Missing(f"no object {ref}")
            return held

        return await self._call(f"get {ref}", work)

    async def locate(self, ref):
        return self._store.as_file(await self.get(ref))

    async def present(self, refs):
        async def work():
            return [ref in self._store.objects for ref in refs]

        return await self._call("present", work)

    async def delete(self, ref):
        async def work():
            place, _, writer = self._find(ref)
            assert place.name not in ("", LOG), "the checkers need every log"
            permissions.check_delete(self._caller, place, writer)
            self._store.objects.pop(ref, None)

        self._store.undeleted.pop(ref, None)
        await self._call(f"delete {ref}", work)

    async def create_log(self, ref):
        store = self._store

        async def work():
            store.check_room()
            return await store.logs.create(self._role, store.resolve(ref))

        return await self._call(f"create {ref}", work)

    async def read_log(self, ref):
        if self._process.misconfigured:
            raise Denied(f"{ref} is not a plain reference to this cache or a listed peer")
        store = self._store
        return await self._call(
            f"read {ref}", lambda: store.logs.read(self._role, store.resolve(ref))
        )

    async def release_log(self, ref):
        store = self._store
        await self._call(
            f"release {ref}", lambda: store.logs.release(self._role, store.resolve(ref))
        )

    async def probe(self):
        async def work():
            if self._role == "router":
                self._store.check_room()

        await self._call("probe", work)

    async def append(self, appends):
        async def work():
            results = await self._store.logs.append(self._role, appends)
            for append, result in zip(appends, results, strict=True):
                if self._witness is not None and isinstance(result, str):
                    self._witness.see_append(self._process, append)
            return results

        try:
            return await self._call("append", work)
        except CacheError as error:
            return [error] * len(appends)
