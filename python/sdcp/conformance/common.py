"""Checks of both roles: transport (section 5.1), malformed messages, and status reports."""

import asyncio
import ssl
from contextlib import suppress
from itertools import pairwise
from typing import Protocol

import cbor2
import h2.connection
import h2.events
import h2.exceptions

from sdcp.conformance.checks import Checks, Skipped, require, same
from sdcp.conformance.exchange import Message, read
from sdcp.conformance.stage import Stage, eventually
from sdcp.protocol.codes import MEDIA_TYPE, StatusRole
from sdcp.transport.base import Request
from sdcp.transport.tls.credentials import Credentials
from sdcp.transport.uris import address, split

_LONGEST_TTL_S = 60


class Trial(Protocol):
    """What these checks need of a `VerifierTrial` or a `DrafterTrial`."""

    stage: Stage

    async def first_request(self) -> tuple[str, Message]:
        """A URL and a body with which a router would start a new session at the subject."""


checks = Checks[Trial]()


def _context(stage: Stage, credentials: Credentials | None, protocol: str = "h2") -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(stage.subject.pki / "ca.crt")
    context.set_alpn_protocols([protocol])
    if credentials is not None:
        context.load_cert_chain(credentials.cert, credentials.key)
    return context


async def _is_served(trial: Trial, context: ssl.SSLContext, *, http1: bool = False) -> bool:
    url, message = await trial.first_request()
    exchange = _post_http1 if http1 else _post_http2
    with suppress(OSError, h2.exceptions.H2Error):  # a timeout is an OSError too
        async with asyncio.timeout(trial.stage.subject.timeout_s):
            reader, writer = await asyncio.open_connection(*address(url), ssl=context)
            try:
                return await exchange(reader, writer, url, cbor2.dumps(message))
            finally:
                writer.transport.abort()
    return False


async def _post_http1(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, url: str, body: bytes
) -> bool:
    origin, path, _ = split(url)
    head = f"POST {path} HTTP/1.1\r\nhost: {origin.removeprefix('https://')}\r\n"
    head += f"content-type: {MEDIA_TYPE}\r\ncontent-length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    return (await reader.read(64)).startswith(b"HTTP/1.1 2")


async def _post_http2(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, url: str, body: bytes
) -> bool:
    origin, path, _ = split(url)
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    target = [(":scheme", "https"), (":authority", origin.removeprefix("https://"))]
    fields = [(":method", "POST"), *target, (":path", path), ("content-type", MEDIA_TYPE)]
    connection.send_headers(1, fields)
    connection.send_data(1, body, end_stream=True)
    writer.write(connection.data_to_send())
    while data := await reader.read(65_536):
        for event in connection.receive_data(data):
            if isinstance(event, h2.events.ResponseReceived):
                return dict(event.headers)[b":status"].startswith(b"2")
            if isinstance(event, h2.events.StreamReset | h2.events.ConnectionTerminated):
                return False
        writer.write(connection.data_to_send())
    return False


@checks("5.1 serves HTTP/2 over TLS 1.3")
async def serves_http2(trial: Trial) -> None:
    context = _context(trial.stage, trial.stage.router_credentials)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    require(await _is_served(trial, context), "a valid request from a router was not served")


@checks("5.1 refuses HTTP/1.1")
async def refuses_http1(trial: Trial) -> None:
    context = _context(trial.stage, trial.stage.router_credentials, "http/1.1")
    require(not await _is_served(trial, context, http1=True), "the request was served")


@checks("5.1 refuses TLS 1.2")
async def refuses_old_tls(trial: Trial) -> None:
    context = _context(trial.stage, trial.stage.router_credentials)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    require(not await _is_served(trial, context), "the request was served")


@checks("5.1 refuses a client without a certificate")
async def refuses_anonymous(trial: Trial) -> None:
    require(not await _is_served(trial, _context(trial.stage, None)), "the request was served")


@checks("5.1 refuses a client of another authority")
async def refuses_foreign(trial: Trial) -> None:
    stage = trial.stage
    context = _context(stage, stage.issue("router", stage.router.uri, foreign=True))
    require(not await _is_served(trial, context), "the request was served")


@checks("5.2 refuses malformed messages with a problem document")
async def refuses_malformed(trial: Trial) -> None:
    stage = trial.stage
    url, message = await trial.first_request()
    bodies: dict[str, Message | bytes] = {
        "a truncated body": cbor2.dumps(message)[:-3],
        "an array as the body": cbor2.dumps([1, 2]),
        "a body without `session`": {k: v for k, v in message.items() if k != "session"},
        "a `session` of 15 octets": message | {"session": message["session"][:15]},
        "text as `epoch`": message | {"epoch": "1"},
    }
    for asked, body in bodies.items():
        (await stage.router.send(stage.subject.role, "POST", url, body, asked=asked)).refusal()


@checks("9 lets only a router start a session")
async def only_routers(trial: Trial) -> None:
    stage = trial.stage
    for role, actor in (("drafter", stage.drafter), ("verifier", stage.verifier)):
        url, message = await trial.first_request()
        asked = f"the request, sent by a {role},"
        (await actor.send(stage.subject.role, "POST", url, message, asked=asked)).refusal()


@checks("6.1 reports its status more often than ttl_ms")
async def reports_status(trial: Trial) -> None:
    stage, subject = trial.stage, trial.stage.subject
    if subject.router is None:
        raise Skipped("status goes to a configured router; name it with --router")

    def reports() -> list[tuple[float, Request]]:
        own = [entry for entry in stage.received if entry[1].peer.uri == subject.uri]
        return [entry for entry in own if entry[1].path.endswith("/status")]

    require(await eventually(reports, subject.timeout_s), f"none came in {subject.timeout_s:g} s")
    ttl_s = read("status", reports()[0][1])["ttl_ms"] / 1000
    if ttl_s > _LONGEST_TTL_S:
        raise Skipped(f"a TTL of {ttl_s:g} s is too long to wait for")
    require(await eventually(lambda: len(reports()) > 1, ttl_s), f"no more came in {ttl_s:g} s")
    for (earlier, request), (later, _) in pairwise(reports()):
        status = read("status", request)
        same("the method", request.method, "PUT")
        require(request.path.startswith("instances/"), f"the status went to {request.path}")
        same("`role`", status["role"], StatusRole[subject.role.upper()].value)
        gap_ms = 1000 * (later - earlier)
        require(gap_ms < status["ttl_ms"], f"{gap_ms:.0f} ms passed between two reports")
