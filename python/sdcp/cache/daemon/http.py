"""The daemon's HTTP front end, for other hosts' caches and for roles that have no socket."""

import asyncio
import re
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, cast, get_args

from sdcp.cache import files
from sdcp.cache.base import CacheError, Conflict, Denied, Full, Malformed, Missing, Stale
from sdcp.cache.daemon import batches, permissions
from sdcp.cache.daemon.peers import INSTANCE_HEADER, LEASE_HEADER, ROLE_HEADER, START_HEADER
from sdcp.cache.daemon.permissions import Caller
from sdcp.cache.daemon.service import Service
from sdcp.cache.options import CacheOptions
from sdcp.cache.refs import LOG, Ref, parse_path
from sdcp.cache.tiers import envelope
from sdcp.protocol.problems import MEDIA_TYPE, Problem
from sdcp.transport.base import Request, Response, Role
from sdcp.transport.patterns import UriSet

# A subclass comes before its base. Any other failure is 503.
_STATUSES = (
    (Malformed, 400),
    (Denied, 403),
    (Missing, 404),
    (Stale, 412),
    (Conflict, 409),
    (Full, 507),
)
_ETAG = re.compile(r'(?:W/)?"[^"]*"')
_parse_log_path = lru_cache(maxsize=16384)(parse_path)  # every round names the same log


class Resources:
    """Answers HTTP requests for the objects and logs that this host holds. It relays nothing."""

    def __init__(self, service: Service, options: CacheOptions, extensions: bool) -> None:
        self._extensions = extensions
        self._service = service
        self._default_lease_ms = options.default_lease_ms
        trusted = options.trusted_caches
        self._trusted = None if trusted is None else UriSet(trusted)

    async def handle(self, request: Request) -> Response:
        try:
            response = await self._route(request)
        except CacheError as error:
            response = _problem(_status(error), str(error))
        if self._extensions and request.peer.role == "cache":
            return response._replace(headers={**response.headers, batches.HEADER: batches.OFFER})
        return response

    async def _route(self, request: Request) -> Response:
        caller = _caller(request, self._trusted)
        batched = request.path in (batches.APPENDS, batches.PRESENT)
        if batched and self._extensions and request.peer.role == "cache":
            return await self._batch(caller, request)
        try:
            ref = parse_path(request.path)
        except Malformed as error:
            return _problem(404, str(error))
        if request.query:
            raise Malformed("a cache reference has no query")
        if ref.name == LOG:
            return await self._log(caller.role, ref, request)
        if ref.name:
            return await self._object(caller, ref, request)
        if request.method != "DELETE":
            return _not_allowed(request, "DELETE")
        await self._service.delete(caller, ref)
        return Response(204, {})

    async def _batch(self, caller: Caller, request: Request) -> Response:
        if request.method != "POST":
            return _not_allowed(request, "POST")
        items = batches.decode(request.body)
        answers: list[Any]
        if request.path == batches.PRESENT:
            if not all(isinstance(item, str) for item in items):
                raise Malformed(f"each item of {batches.PRESENT} is a path")
            answers = await self._service.objects.present(caller, [*map(parse_path, items)], False)
        else:
            if not all(batches.has_types(item, str, bytes, str) for item in items):
                raise Malformed(f"each item of {batches.APPENDS} is a path, a record and a tag")
            results = await self._service.logs.append(caller.role, items, _parse_log_path)
            answers = [r if isinstance(r, str) else [_status(r), str(r)] for r in results]
        return Response(200, {"content-type": "application/cbor"}, batches.encode(answers))

    async def _object(self, caller: Caller, ref: Ref, request: Request) -> Response:
        objects = self._service.objects
        precondition = partial(_check_preconditions, request.headers)
        match request.method:
            case "GET":
                found = await objects.locate(caller, ref, 0, remote=False)
                if self._extensions and request.headers.get("accept") == envelope.MEDIA_TYPE:
                    meta, apart = (
                        objects.tiers.metadata(ref, found),
                        START_HEADER in request.headers,
                    )
                    return await asyncio.to_thread(_enveloped, ref, meta, found.path, apart)
                return _not_modified(request, found.etag) or _content(
                    await files.read(found.path), found.etag, "application/octet-stream"
                )
            case "PUT":
                lease_ms = self._lease_ms(request)
                stored, new = await objects.put(caller, ref, request.body, lease_ms, precondition)
                assert stored is not None
                return Response(201 if new else 204, {"etag": stored.etag})
            case "DELETE":
                await objects.delete(caller, ref, precondition)
                return Response(204, {})
        return _not_allowed(request, "GET, PUT, DELETE")

    def _lease_ms(self, request: Request) -> int:
        text = request.headers.get(LEASE_HEADER, str(self._default_lease_ms))
        if not re.fullmatch(r"[0-9]{1,20}", text):
            raise Malformed(f"{LEASE_HEADER} must be a whole number of milliseconds")
        return int(text)

    async def _log(self, role: Role, ref: Ref, request: Request) -> Response:
        logs = self._service.logs
        # Whoever may do anything with a log may read it, so others learn nothing from a status.
        permissions.check(role, "read a log")
        match request.method:
            case "GET":
                log = await logs.read(role, ref)
                return _not_modified(request, log.etag) or _content(
                    log.records, log.etag, "application/cbor-seq"
                )
            case "DELETE":
                permissions.check(role, "delete a log")
                conditional = request.headers.keys() & {"if-match", "if-none-match"}
                etag = await self._matching_etag(role, ref, request) if conditional else None
                await logs.delete(role, ref, etag)
                return Response(204, {})
            case "PUT" if request.headers.get("if-none-match") == "*":
                permissions.check(role, "create a log")
                if request.body or "if-match" in request.headers:
                    raise Malformed("a log is created with an empty body and no If-Match")
                return Response(201, {"etag": await logs.create(role, ref)})
            case "PUT" | "POST" if request.headers.get("if-match", "*") == "*":
                return _problem(428, "a write to a log needs If-Match with the log's entity tag")
            case "PUT":
                return Response(204, {"etag": await self._replace_log(role, ref, request)})
            case "POST":
                etag = request.headers["if-match"]
                if not _ETAG.fullmatch(etag):
                    etag = await self._matching_etag(role, ref, request)
                etag = await logs.extend(role, ref, request.body, etag, many=False)
                return Response(204, {"etag": etag})
        return _not_allowed(request, "GET, PUT, POST, DELETE")

    async def _matching_etag(self, role: Role, ref: Ref, request: Request) -> str:
        etag = (await self._service.logs.read(role, ref)).etag
        _check_preconditions(request.headers, etag)
        return etag

    async def _replace_log(self, role: Role, ref: Ref, request: Request) -> str:
        try:
            log = await self._service.logs.read(role, ref)
        except Missing as error:
            raise Stale(str(error)) from None
        _check_preconditions(request.headers, log.etag)
        if not request.body.startswith(log.records):
            raise Conflict("a PUT may only add records to the end of a log")
        added = request.body[len(log.records) :]
        if not added:
            return log.etag
        return await self._service.logs.extend(role, ref, added, log.etag, many=True)


def _enveloped(ref: Ref, meta: envelope.Metadata, path: str, apart: bool) -> Response:
    content = files.mapped(path)
    start, headers = envelope.header(ref, meta, content), {"content-type": envelope.MEDIA_TYPE}
    if apart:
        return Response(200, headers | {START_HEADER: start.hex()}, cast(bytes, content))
    return Response(200, headers, b"".join((start, content)))


def _status(error: CacheError) -> int:
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 503)


def _caller(request: Request, trusted: UriSet | None) -> Caller:
    """Whose permissions apply: the caller's, or those of the role that a trusted cache acts for."""
    role, uri = request.peer
    if role != "cache":
        return Caller(role, uri, stranger=role == "drafter")
    instance = f"{uri} {request.headers.get(INSTANCE_HEADER, '')[:64]}"
    if trusted is not None and uri not in trusted:
        return Caller("drafter", instance, stranger=True)
    acting = request.headers.get(ROLE_HEADER, "cache")
    if acting not in get_args(Role):
        raise Malformed(f"{ROLE_HEADER} does not name a role")
    return Caller(cast(Role, acting), instance)


def _listed(header: str, etag: str | None) -> bool:
    return etag is not None and (header == "*" or etag in _ETAG.findall(header))


def _check_if_match(headers: Mapping[str, str], etag: str | None) -> None:
    if "if-match" in headers and not _listed(headers["if-match"], etag):
        raise Stale("If-Match does not list the current entity tag")


def _none_match_lists(headers: Mapping[str, str], etag: str | None) -> bool:
    # RFC 9110 compares this one weakly.
    return _listed(headers.get("if-none-match", "").replace('W/"', '"'), etag)


def _check_preconditions(headers: Mapping[str, str], etag: str | None) -> None:
    _check_if_match(headers, etag)
    if _none_match_lists(headers, etag):
        raise Stale("If-None-Match matches what is there")


def _not_modified(request: Request, etag: str) -> Response | None:
    _check_if_match(request.headers, etag)
    return Response(304, {"etag": etag}) if _none_match_lists(request.headers, etag) else None


def _content(body: bytes, etag: str, media_type: str) -> Response:
    headers = {"etag": etag, "content-type": media_type, "cache-control": "no-store"}
    return Response(200, headers, body)


def _not_allowed(request: Request, allowed: str) -> Response:
    return _problem(405, f"{request.method} is not one of {allowed}", allow=allowed)


def _problem(status: int, detail: str, **headers: str) -> Response:
    body = Problem(status, detail).document()
    return Response(status, {"content-type": MEDIA_TYPE, **headers}, body)
