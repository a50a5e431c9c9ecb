"""Requests, responses and the client that the roles are given. No sockets here."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol, runtime_checkable

Role = Literal["router", "verifier", "drafter", "cache"]


class Identity(NamedTuple):
    """What a certificate says of its holder."""

    role: Role
    uri: str  # the base URI, normalised, without a final slash


class Request(NamedTuple):
    """An HTTP request as a handler gets it, with the identity in the caller's certificate."""

    method: str
    path: str  # below the server's base URI, without a leading slash, still percent-encoded
    query: str
    headers: Mapping[str, str]  # names in lower case
    body: bytes
    peer: Identity


class Response(NamedTuple):
    """An HTTP response with its whole body."""

    status: int
    headers: Mapping[str, str]  # names in lower case
    body: bytes = b""


# Cancelled when the client resets the stream or goes away.
Handler = Callable[[Request], Awaitable[Response]]


class NoResponse(Exception):
    """A request got no response. It may or may not have been acted on."""


class Unreachable(NoResponse):
    """The connection was refused, reset or closed, or the peer is not who it should be."""


class TimedOut(NoResponse):
    """No response came within the request's time limit."""


class NotOffered(NoResponse):
    """The peer takes no bulk requests, as one of the first release does not."""


@runtime_checkable
class Downloader(Protocol):
    """What a client may also offer, for large objects from a cache."""

    def download(
        self, url: str, headers: Mapping[str, str], timeout_s: float
    ) -> AbstractContextManager[tuple[Response, Iterator[memoryview]]]:
        """Makes a GET, blocking. Gives the response and its body, each chunk over the last."""


class Client(Protocol):
    """Sends HTTP requests to other roles, and checks their certificates."""

    async def request(
        self,
        method: str,
        url: str,
        *,
        role: Role,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
        timeout_s: float,
        lane: str = "",
    ) -> Response:
        """Sends one request and never repeats it. Cancelling the call resets the stream.

        The server's certificate must have `role` and a base URI above `url`. Each lane has
        connections of its own, so that long polls cannot use up the streams of other calls.
        """
