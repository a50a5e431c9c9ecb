"""What a front end asks of the router, and what it gets back."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sdcp.errors import SdcpError
from sdcp.protocol.codes import TENANT_BYTES, Action
from sdcp.protocol.messages import Options, Sampling

OPEN_SCOPE = bytes(16)  # of requests that come with no API key

FinishReason = Literal["stop", "length"]


class BadRequest(SdcpError):
    """The request cannot be served as it is."""


class Overloaded(SdcpError):
    """The router, or every verifier, is at its limit of sessions."""


class NotReady(SdcpError):
    """No verifier serves the model, or the commit log cannot be reached."""


class Unserved(NotReady):
    """A verifier would not open the session, for a fault of its own."""


class Rejected(BadRequest):
    """A verifier would not open the session, and blames the request."""


class UnknownSession(SdcpError):
    """No session with this id can be resumed in this scope."""

    def __init__(self) -> None:
        super().__init__("no resumable response of yours has this id")


class GenerationFailed(SdcpError):
    """The session ended early. The tokens delivered before stand."""


class Variant(NamedTuple):
    """The weights and precision in which a verifier runs a model. None stands for unknown."""

    weights: bytes | None = None
    precision: str | None = None

    def matches(self, other: "Variant") -> bool:
        """Whether the two agree in all that both of them know."""
        return all(not a or not b or a == b for a, b in zip(self, other, strict=True))

    def __str__(self) -> str:
        weights = self.weights.hex()[:16] if self.weights else "unknown"
        return f"weights {weights} in precision {self.precision or 'unknown'}"


@dataclass(frozen=True)
class Target:
    """A target model. `vocab` and `context` stand in where a verifier does not report its own."""

    name: str
    tokenizer: bytes
    vocab: int
    context: int
    weights: bytes | None = None  # None: those of a verifier that reports this name
    variant: Variant = field(default_factory=Variant)  # of a request under way; never stored
    base: "Target | None" = None  # what it is a LoRA adapter of; not stored, as `variant` says more


@dataclass(frozen=True)
class Speculation:
    """Overrides of the router's choices. None leaves the choice to it."""

    drafters: tuple[str, ...] | None = None  # model names or digests in hex; () for no drafter
    rule: int | None = None
    m_max: int | None = None
    ladder: tuple[Action, ...] | None = None


@dataclass(frozen=True)
class Request:
    """One prompt to continue, and how."""

    target: Target
    prompt: list[int]
    max_tokens: int | None = None  # cut to what the context holds; None fills it
    stop_tokens: tuple[int, ...] = ()
    sampling: Sampling = field(default_factory=lambda: Sampling(temperature_milli=0))
    options: Options = field(default_factory=Options)
    speculation: Speculation = Speculation()
    scope: bytes = OPEN_SCOPE  # requests share KV only within one
    note: bytes | None = None  # makes it resumable; given back to the front end that adopts it
    priority: int = 0  # the lower goes first, among the requests of its scope
    trace: str = ""  # the span that its session belongs under; never stored
    prediction: Sequence[int] = ()  # what the client expects the output to resemble
    cache_salt: str = ""  # divides the scope's KV; not stored, since the contract has the result

    @property
    def least_context(self) -> int:
        """The positions that it needs: the prompt's, and one more unless it generates nothing."""
        return len(self.prompt) + (self.max_tokens != 0)

    @property
    def kv_scope(self) -> bytes:
        """The contract's scope. Salt changes only the half that does not tell tenants apart."""
        if not self.cache_salt:
            return self.scope
        salt = self.cache_salt.encode(errors="surrogatepass")
        digest = hashlib.sha256(b"SDCP-SALT-1" + self.scope + salt).digest()
        return self.scope[:TENANT_BYTES] + digest[: len(self.scope) - TENANT_BYTES]


class Chunk(NamedTuple):
    """Committed tokens, in order. A stop token is delivered like any other."""

    tokens: list[int]
    origins: bytes | None  # see sdcp.protocol.origins; None from a verifier without extensions
    logprobs: list[bytes] | None  # see sdcp._native.sampling.logprobs; None unless asked for
    finish: FinishReason | None  # set on the last chunk, which may hold no tokens
