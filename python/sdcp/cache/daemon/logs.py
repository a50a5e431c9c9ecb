"""The daemon's operations on commit logs, for both of its front ends."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from sdcp.cache.base import CacheError, Log, Malformed
from sdcp.cache.daemon import permissions
from sdcp.cache.daemon.peers import Forward, Peers
from sdcp.cache.records import LogStore, LogWrite, RecordInfo, inspect
from sdcp.cache.refs import LOG, Ref
from sdcp.transport.base import Role


class Logs:
    """Checks the caller's permission, then uses the local log store or forwards to a peer."""

    def __init__(
        self, store: LogStore, peers: Peers, resolve: Callable[[str], Ref], replicated: bool
    ) -> None:
        self.store = store
        self._peers = peers
        self._resolve = resolve
        self._replicated = replicated

    def is_here(self, ref: Ref) -> bool:
        """Whether the local store has the log. A replicated store has every cache's logs."""
        return self._replicated or not ref.peer

    async def create(self, role: Role, ref: Ref) -> str:
        _check(role, "create a log", ref)
        if not self.is_here(ref):
            return await self._peers.create_log(role, ref)
        return await self.store.create(ref.space)

    async def read(self, role: Role, ref: Ref) -> Log:
        _check(role, "read a log", ref)
        if not self.is_here(ref):
            return await self._peers.read_log(role, ref)
        return await self.store.read(ref.space)

    async def delete(self, role: Role, ref: Ref, etag: str | None = None) -> None:
        _check(role, "delete a log", ref)
        if not self.is_here(ref):
            await self._peers.delete(permissions.Caller(role), ref)
        else:
            await self.store.delete(ref.space, etag)

    async def release(self, role: Role, ref: Ref) -> None:
        """Lets a local log go early. A peer's stays for its retention."""
        _check(role, "delete a log", ref)
        if self.is_here(ref):
            await self.store.release(ref.space)

    async def append(
        self,
        role: Role,
        appends: Iterable[tuple[str, bytes, str]],
        resolve: Callable[[str], Ref] | None = None,
    ) -> list[str | CacheError]:
        """Appends each (reference, record, tag): local ones in one sync, the rest at peers."""
        results: list[str | CacheError] = []
        local: dict[int, LogWrite] = {}
        forwarded: dict[str, dict[int, Forward]] = {}
        resolve = resolve or self._resolve
        for index, (text, record, etag) in enumerate(appends):
            try:
                ref = resolve(text)
                infos = inspect(record)
                _check_records(role, ref, infos)
            except CacheError as error:
                results.append(error)
                continue
            results.append("")
            if self.is_here(ref):
                local[index] = LogWrite(ref.space, etag, record, infos)
            else:
                forwarded.setdefault(ref.peer, {})[index] = Forward(ref, record, etag)
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._peers.append(role, list(batch.values())))
                for batch in forwarded.values()
            ]
            outcomes = await self.store.extend(list(local.values())) if local else []
        outcomes += chain.from_iterable(task.result() for task in tasks)
        for index, outcome in zip(chain(local, *forwarded.values()), outcomes, strict=True):
            results[index] = outcome
        return results

    async def extend(self, role: Role, ref: Ref, data: bytes, etag: str, *, many: bool) -> str:
        """Adds one record, or with `many` a sequence of them, to a local log: all or none."""
        infos = inspect(data, many=many)
        _check_records(role, ref, infos)
        (result,) = await self.store.extend([LogWrite(ref.space, etag, data, infos)])
        if isinstance(result, CacheError):
            raise result
        return result


def _check(role: Role, action: permissions.Action, ref: Ref) -> None:
    if ref.name != LOG:
        raise Malformed(f"{ref} is not a commit log, whose name is {LOG}")
    permissions.check(role, action)


def _check_records(role: Role, ref: Ref, infos: Sequence[RecordInfo]) -> None:
    for _, fence in infos:
        _check(role, "fence a log" if fence else "commit to a log", ref)
