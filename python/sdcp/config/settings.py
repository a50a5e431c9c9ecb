"""Everything that an operator can set. docs/configuration.md describes each key."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from sdcp.api.options import ApiOptions
from sdcp.cache.daemon.main import CacheOptions
from sdcp.drafter.options import DrafterOptions
from sdcp.drafter.proposers.remote.address import ServerOptions, shown
from sdcp.engine.base import EngineOptions
from sdcp.errors import SdcpError
from sdcp.router.options import RouterOptions
from sdcp.transport.h2.limits import Limits
from sdcp.verifier.options import VerifierOptions

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUFFIX = "suffix"
NO_DRAFT = "none"


@dataclass(frozen=True)
class TargetSettings:
    """One of a router's several targets. The fields mean what those of `Settings` do."""

    target: str
    served_name: str | None = None
    target_weights: bytes | None = None


@dataclass(frozen=True)
class EngineSettings(EngineOptions):
    factory: str | None = None  # module:Class; None is the built-in engine


@dataclass(frozen=True)
class DraftEngineSettings(EngineSettings):
    dtype: str = "int8"  # a drafter's precision cannot change the output


@dataclass(frozen=True)
class CacheSettings(CacheOptions):
    # These three are replaced when the daemon starts, from its certificate and its state folder.
    uri: str = "https://localhost"
    folder: Path = Path()
    socket_dir: Path = Path()


@dataclass(frozen=True)
class ApiSettings(ApiOptions):
    host: str = "127.0.0.1"
    port: int = 8000

    def url(self, host: str, port: int) -> str:
        """How this machine reaches the API, once it is bound to that address."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        scheme = "http" if self.tls_cert is None else "https"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


@dataclass(frozen=True)
class NodeSettings:
    """One instance's place in a deployment. A cluster on one machine fills this in for each."""

    ca: Path | None = None
    cert: Path | None = None  # names the instance's role and base URI
    key: Path | None = None
    listen: str | None = None  # HOST:PORT; None takes them from the base URI
    routers: tuple[str, ...] = ()
    socket_dir: Path | None = None  # the cache daemon's; None is in the state folder
    ttl_ms: int = 5000
    cache_wait_s: float = 30.0
    frozen_s: float = 60.0  # a child of `serve` that is silent for this long is killed
    drain_s: float = 10.0  # for sessions to move away, once the instance is told to stop


@dataclass(frozen=True)
class MetricsSettings:
    host: str = "127.0.0.1"
    port: int | None = None


@dataclass(frozen=True)
class LogSettings:
    level: Literal["debug", "info", "warning", "error", "off"] = "info"
    format: Literal["text", "json"] = "text"


@dataclass(frozen=True, kw_only=True)
class Settings:
    target: str | None = None
    draft: tuple[str, ...] = ()  # models, URLs or "suffix"; "none" for none; empty for the default
    served_name: str | None = None
    target_weights: bytes | None = None  # for a router, which has no weights to hash
    targets: tuple[TargetSettings, ...] = ()
    verifiers: int = 1
    processes: bool = False
    state_dir: Path | None = None
    extensions: bool = True
    always_speculate: bool = False
    engine: EngineSettings = field(default_factory=EngineSettings)
    draft_engine: DraftEngineSettings = field(default_factory=DraftEngineSettings)
    draft_server: ServerOptions = field(default_factory=ServerOptions)
    router: RouterOptions = field(default_factory=RouterOptions)
    verifier: VerifierOptions = field(default_factory=VerifierOptions)
    drafter: DrafterOptions = field(default_factory=DrafterOptions)
    cache: CacheSettings = field(default_factory=CacheSettings)
    api: ApiSettings = field(default_factory=ApiSettings)
    transport: Limits = field(default_factory=Limits)
    node: NodeSettings = field(default_factory=NodeSettings)
    metrics: MetricsSettings = field(default_factory=MetricsSettings)
    log: LogSettings = field(default_factory=LogSettings)

    def __post_init__(self) -> None:
        if not isinstance(self.draft, tuple | list):
            raise SdcpError("draft must be a list of names, even for one")
        for name in self.draft:
            shown(str(name))  # refuses a bad URL
        if NO_DRAFT in self.draft and len(self.draft) > 1:
            raise SdcpError(f"the draft {NO_DRAFT!r} cannot be given beside another")
        if self.verifiers < 1:
            raise SdcpError(f"verifiers must be at least 1, not {self.verifiers}")

    @property
    def target_model(self) -> str:
        if self.target is None and self.targets:
            raise SdcpError("only `sdcp router` serves several targets; choose one with --target")
        return DEFAULT_TARGET if self.target is None else str(self.target)

    @property
    def target_name(self) -> str:
        listed = (each.served_name for each in self.targets if each.target == self.target)
        return self.served_name or next(listed, None) or self.target_model

    def each_target(self) -> list["Settings"]:
        """What a router serves, as settings with one target each: `target`, then `targets`."""
        if not self.targets:
            return [self]
        found = [replace(self, targets=(), **vars(each)) for each in self.targets]
        if self.target is not None:
            own = replace(self, targets=(), served_name=self.target_name)
            twins = [e for e in found if (e.target, e.target_name) == (own.target, own.target_name)]
            weights = own.target_weights or next((twin.target_weights for twin in twins), None)
            found = [replace(own, target_weights=weights), *(e for e in found if e not in twins)]
        elif self.served_name or self.target_weights:
            raise SdcpError("served_name and target_weights need a target; or put them in targets")
        names = [each.target_name for each in found]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise SdcpError(f"two targets are called {repeated}; give each its own served_name")
        return found

    @property
    def longest_drain_s(self) -> float:
        return max(self.api.drain_s, self.node.drain_s)

    @property
    def drafts(self) -> tuple[str, ...]:
        """One name for each drafter to start."""
        if not self.draft:
            return (DEFAULT_DRAFT if self.target is None and not self.targets else SUFFIX,)
        return tuple(str(name) for name in self.draft if name != NO_DRAFT)
