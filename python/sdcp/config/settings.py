"""Everything that an operator can set. docs/configuration.md describes each key."""

import os
import re
from dataclasses import dataclass, field, is_dataclass, replace
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from sdcp.api.options import ApiOptions
from sdcp.cache.options import CacheOptions
from sdcp.config.schema import BadValue, Key, keys_of
from sdcp.drafter.options import DrafterOptions
from sdcp.drafter.proposers.remote.address import ServerOptions, shown
from sdcp.engine.base import EngineOptions
from sdcp.errors import SdcpError
from sdcp.limits import (
    Check,
    Digest,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    Text,
    UpToAnHour,
    between,
    must_be,
)
from sdcp.models.context import LONGEST
from sdcp.models.revisions import REVISION
from sdcp.protocol.codes import M_LIMIT
from sdcp.router.options import RouterOptions
from sdcp.transport.h2.limits import Limits
from sdcp.transport.patterns import UriPattern
from sdcp.verifier.options import VerifierOptions

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUFFIX = "suffix"
NO_DRAFT = "none"

# These fields are filled in by sdcp, and have no key. A draft model is never split.
_DERIVED = {"cache.uri", "cache.folder", "cache.socket_dir", "router.always_speculate"}
_DERIVED |= {"draft_engine.tensor_parallel", "draft_engine.max_draft"}
_DERIVED |= {
    f"{section}.{name}"
    for section in ("engine", "draft_engine")
    for name in ("host_kv_bytes", "device_weight_bytes", "device_kv_share", "max_model_len")
}
_RENAMED = {"api.api_keys": "api.keys"}
# These keys of `TargetSettings` fall back on the top level's. The others describe one model alone.
_INHERITED = ("max_model_len", "generation_config", "reasoning", "special_tokens_in_text")
_UNITS = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}


def _path_as_text(name: object) -> object:
    return os.fspath(name) if isinstance(name, os.PathLike) else name


def _token_count(value: object) -> object:
    """Reads a number as vLLM's flags spell it: 32k is 32,000, and 32K is 32,768."""
    match = isinstance(value, str) and re.fullmatch(r"(\d{1,12}(?:\.\d{1,6})?)([kKmM]?)", value)
    if match and (count := Decimal(match[1]) * _UNITS[match[2]]) % 1 == 0:
        return int(count)
    return value


ModelName = Annotated[Text, Check(_path_as_text, raw=True)]
Dtype = Literal["auto", "float32", "bfloat16", "float16", "int8"]
_DEVICE = must_be("auto, cpu, cuda or cuda:N", re.compile(r"auto|cpu|cuda(:\d+)?").fullmatch)
_FACTORY = must_be(
    "builtin, llama.cpp, vllm or the form module:Class",
    re.compile(r"builtin|llama\.cpp|vllm|[\w.]+:\w+").fullmatch,
)
_ADAPTER = must_be("the form NAME=ADAPTER", re.compile(r"[^=\s][^=]*(=.+)?").fullmatch)
_HTTP_URL = must_be("an http or https URL", re.compile(r"https?://[^\s/]+\S*").fullmatch)
_ADDRESS = must_be("the form HOST:PORT", re.compile(r".*:[0-9]+").fullmatch)
Revision = Annotated[str, must_be("a branch, a tag or a commit", REVISION.fullmatch)]
TokenCount = Annotated[int, between(2, LONGEST), Check(_token_count, raw=True)]
GenerationConfig = Literal["none", "auto"]
Reasoning = Literal["separate", "inline"]


@dataclass(frozen=True)
class TargetSettings:
    """One of a router's several targets. The fields mean what those of `Settings` do."""

    target: ModelName
    served_name: Text | None = None
    target_weights: Digest | None = None
    adapters: tuple[Annotated[Text, _ADAPTER], ...] = ()
    revision: Revision | None = None
    chat_template: Path | None = None
    max_model_len: TokenCount | None = None  # for these four, None takes the top level's
    generation_config: GenerationConfig | None = None
    reasoning: Reasoning | None = None
    special_tokens_in_text: StrictBool | None = None


@dataclass(frozen=True)
class EngineSettings(EngineOptions):
    """Which engine scores the target, and the options that it is given."""

    device: Annotated[Text, _DEVICE] = "auto"
    dtype: Dtype = "auto"
    factory: Annotated[Text, _FACTORY] | None = None  # None: the best that is installed
    args: tuple[Text, ...] = ()  # for llama.cpp or vLLM, in its own spelling
    max_draft: Annotated[int, between(1, M_LIMIT)] | None = None


@dataclass(frozen=True)
class DraftEngineSettings(EngineSettings):
    """The same for draft models."""

    dtype: Dtype = "int8"  # a drafter's precision cannot change the output


@dataclass(frozen=True)
class CacheSettings(CacheOptions):
    """The cache daemon's options. Its certificate and state folder supply these three."""

    uri: str = "https://localhost"
    folder: Path = Path()
    socket_dir: Path = Path()


@dataclass(frozen=True)
class ApiSettings(ApiOptions):
    """The public API's options, and its address."""

    host: Text = "127.0.0.1"
    port: Annotated[int, between(0, 65535)] = 8000

    def url(self, host: str, port: int) -> str:
        """The URL at which this machine reaches an API that is bound to that address."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        scheme = "http" if self.tls_cert is None else "https"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


@dataclass(frozen=True)
class NodeSettings:
    """One instance's certificate, address and routers. `sdcp serve` fills these in for each."""

    ca: Path | None = None
    cert: Path | None = None  # names the instance's role and base URI
    key: Path | None = None
    listen: Annotated[Text, _ADDRESS] | None = None  # None takes it from the base URI
    routers: tuple[UriPattern, ...] = ()
    socket_dir: Path | None = None  # the cache daemon's; None is in the state folder
    ttl_ms: Annotated[int, between(100, 3_600_000)] = 5000
    cache_wait_s: PositiveFloat = 30.0
    frozen_s: PositiveFloat = 60.0  # a child of `serve` that is silent for this long is killed
    drain_s: UpToAnHour = 10.0  # for sessions to move away, once the instance is told to stop
    crl: Path | None = None  # lists the certificates that are revoked


@dataclass(frozen=True)
class MetricsSettings:
    """Where an instance serves Prometheus metrics and health probes, if it has a port."""

    host: Text = "127.0.0.1"
    port: Annotated[int, between(1, 65535)] | None = None


@dataclass(frozen=True)
class LogSettings:
    """What is logged to stderr, and in which format."""

    level: Literal["debug", "info", "warning", "error", "off"] = "info"
    format: Literal["text", "json"] = "text"


@dataclass(frozen=True)
class TraceSettings:
    """Where OpenTelemetry spans go, if anywhere."""

    endpoint: Annotated[Text, _HTTP_URL] | None = None
    share: Annotated[float, between(0, 1)] = 1.0  # of the requests that come with no decision


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The whole configuration. Making one checks every value, and raises SdcpError at a bad one."""

    target: ModelName | None = None
    draft: tuple[ModelName, ...] = ()  # models, URLs, "suffix" or "none"; empty for the default
    head: ModelName | None = None  # a prediction head, for a verifier that is started by itself
    adapters: tuple[Annotated[Text, _ADAPTER], ...] = ()  # a router needs only their names
    served_name: Text | None = None
    target_weights: Digest | None = None  # for a router, which has no weights to hash
    revision: Revision | None = None  # of the target, on the hub
    chat_template: Path | None = None  # in place of the target's own
    max_model_len: TokenCount | None = None
    generation_config: GenerationConfig = "none"  # auto applies the target's sampling defaults
    reasoning: Reasoning = "separate"
    special_tokens_in_text: bool = False  # messages may spell special tokens
    targets: tuple[TargetSettings, ...] = ()
    verifiers: Annotated[int, between(1, 64)] = 1
    processes: bool = False
    state_dir: Path | None = None
    extensions: bool = True
    always_speculate: bool = False
    kv_memory_bytes: PositiveInt | None = None  # for all of a host's engines on the CPU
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
    trace: TraceSettings = field(default_factory=TraceSettings)

    def __post_init__(self) -> None:
        if not isinstance(self.draft, tuple | list):
            raise SdcpError("draft must be a list of names, even for one")
        for key in _TOP_LEVEL:
            object.__setattr__(self, key.field, _checked(key, getattr(self, key.field)))
        for name in self.draft:
            shown(name)  # refuses a bad URL
        if NO_DRAFT in self.draft and len(self.draft) > 1:
            raise SdcpError(f"the draft {NO_DRAFT!r} cannot be given beside another")
        if self.adapters and not self.extensions:
            raise SdcpError("adapters need extensions, by which a verifier tells of them")
        if len(self.adapter_sources) < len(self.adapters):
            raise SdcpError("two adapters have the same name")

    @property
    def target_model(self) -> str:
        if self.target is None and self.targets:
            raise SdcpError("only `sdcp router` serves several targets; choose one with --target")
        return DEFAULT_TARGET if self.target is None else self.target

    @property
    def target_name(self) -> str:
        listed = (each.served_name for each in self.targets if each.target == self.target)
        return self.served_name or next(listed, None) or self.target_model

    @property
    def adapter_sources(self) -> dict[str, str]:
        """Each adapter's folder, file or name on the hub, if given, by its served name."""
        parts = (each.partition("=") for each in self.adapters)
        return {name.strip(): source.strip() for name, _, source in parts}

    def own_target(self) -> "Settings":
        """The settings of `target` alone, with what its entry in `targets` adds, if it has one."""
        own = replace(self, targets=(), served_name=self.target_name)
        for entry in filter(self._is_own, self.targets):
            given = {name: value for name, value in vars(entry).items() if value is not None}
            added = {n: v for n, v in given.items() if n in _INHERITED or not getattr(own, n)}
            own = replace(own, **added)
        return own

    def _is_own(self, entry: TargetSettings) -> bool:
        name = entry.served_name or entry.target
        return entry.target == self.target and name == self.target_name

    def _of_entry(self, entry: TargetSettings) -> "Settings":
        given = {n: v for n, v in vars(entry).items() if v is not None or n not in _INHERITED}
        return replace(self, targets=(), **given)

    def each_target(self) -> list["Settings"]:
        """What a router serves, as settings with one target each: `target`, then `targets`."""
        found = [self._of_entry(each) for each in self.targets if not self._is_own(each)]
        if not self.targets:
            found = [self]
        elif self.target is not None:
            found.insert(0, self.own_target())
        elif self.served_name or self.target_weights:
            raise SdcpError("served_name and target_weights need a target; or put them in targets")
        elif self.adapters:
            raise SdcpError("adapters need a target; or put them in targets")
        elif self.revision or self.chat_template:
            raise SdcpError("revision and chat_template need a target; or put them in targets")
        names = [name for each in found for name in (each.target_name, *each.adapter_sources)]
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
        return tuple(name for name in self.draft if name != NO_DRAFT)


_TOP_LEVEL = list(keys_of(Settings))


@cache
def keys() -> dict[str, Key]:
    """Every key that a file, a variable or a flag can set, by name."""
    found: list[Key] = []
    for key in _TOP_LEVEL:
        found += keys_of(key.kind, key.name) if is_dataclass(key.kind) else [key]
    named = (key._replace(name=_RENAMED.get(key.name, key.name)) for key in found)
    return {key.name: key for key in named if key.name not in _DERIVED}


def _checked(key: Key, value: Any) -> object:
    """A field of `Settings` in canonical form. A section may be of a base class of its own."""
    if not is_dataclass(key.default):
        return key.check(value)
    if not isinstance(value, key.kind) and type(value) not in key.kind.__mro__[:-1]:
        raise BadValue(f"{key.name} needs {key.kind.__name__}, not {type(value).__name__}")
    given = vars(value)
    inner = (each for each in keys().values() if each.section == key.name and each.field in given)
    return replace(value, **{each.field: each.check(given[each.field]) for each in inner})
