"""The flags that stand for keys of the configuration. Their text is checked there."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sdcp.errors import SdcpError

if TYPE_CHECKING:
    from sdcp.config.settings import Settings

_Text = str | None
_Texts = list[str] | None


def _flag(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


Config = Annotated[Path | None, _flag("--config", "FILE", "A TOML file; else $SDCP_CONFIG.")]
Set = Annotated[_Texts, _flag("--set", "KEY=VALUE", "Any key of the configuration. Repeats.")]
Target = Annotated[_Text, _flag("--target", "MODEL", "The target: a hub name or a folder.")]
Draft = Annotated[_Texts, _flag("--draft", "MODEL", "A model, a URL, suffix or none. Repeats.")]
ServedName = Annotated[_Text, _flag("--served-name", "NAME", "What clients call the target.")]
Engine = Annotated[_Text, _flag("--engine", "MODULE:CLASS", "An engine to replace the built-in.")]
Device = Annotated[_Text, _flag("--device", "DEVICE", "auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[_Text, _flag("--dtype", "DTYPE", "auto, float32, bfloat16, float16 or int8.")]
DraftDtype = Annotated[_Text, _flag("--draft-dtype", "DTYPE", "For draft models; int8 by default.")]
Threads = Annotated[_Text, _flag("--threads", "N", "CPU threads; every core by default.")]
TensorParallel = Annotated[_Text, _flag("--tensor-parallel", "N", "Split the target N ways.")]
NoExtensions = Annotated[bool, typer.Option("--no-extensions", help="Speak only the draft.")]
Host = Annotated[_Text, _flag("--host", "HOST", "The API's address; 127.0.0.1 by default.")]
Port = Annotated[_Text, _flag("--port", "PORT", "The API's port; 8000 by default.")]
ApiKey = Annotated[_Texts, _flag("--api-key", "KEY", "Repeats. $SDCP_API_KEYS stays out of ps.")]
StateDir = Annotated[_Text, _flag("--state-dir", "DIR", "Holds commit logs and sockets.")]
Verifiers = Annotated[_Text, _flag("--verifiers", "N", "How many verifiers; 1 by default.")]
Processes = Annotated[bool, typer.Option("--processes", help="A process for each instance.")]
Ca = Annotated[_Text, _flag("--ca", "FILE", "The authority's certificate.")]
Cert = Annotated[_Text, _flag("--cert", "FILE", "This instance's certificate, with its URI.")]
Key = Annotated[_Text, _flag("--key", "FILE", "Its key; by default beside the certificate.")]
Listen = Annotated[_Text, _flag("--listen", "HOST:PORT", "By default those of its URI.")]
Router = Annotated[_Texts, _flag("--router", "URI", "A router to report to. Repeats.")]
Peer = Annotated[_Texts, _flag("--peer", "URI", "Another host's cache daemon. Repeats.")]
MetricsPort = Annotated[_Text, _flag("--metrics-port", "PORT", "Serves /metrics in plain HTTP.")]
LogLevel = Annotated[_Text, _flag("--log-level", "LEVEL", "debug, info, warning, error or off.")]
LogFormat = Annotated[_Text, _flag("--log-format", "FORMAT", "text or json.")]

# By the name of the command's parameter, which is that of the flag.
KEYS = {
    "target": ["target"],
    "draft": ["draft"],
    "served_name": ["served_name"],
    "engine": ["engine.factory", "draft_engine.factory"],
    "device": ["engine.device", "draft_engine.device"],
    "threads": ["engine.threads", "draft_engine.threads"],
    "tensor_parallel": ["engine.tensor_parallel"],
    "dtype": ["engine.dtype"],
    "draft_dtype": ["draft_engine.dtype"],
    "no_extensions": ["extensions"],
    "host": ["api.host"],
    "port": ["api.port"],
    "api_key": ["api.keys"],
    "state_dir": ["state_dir"],
    "verifiers": ["verifiers"],
    "processes": ["processes"],
    "ca": ["node.ca"],
    "cert": ["node.cert"],
    "key": ["node.key"],
    "listen": ["node.listen"],
    "router": ["node.routers"],
    "peer": ["cache.peers"],
    "metrics_port": ["metrics.port"],
    "log_level": ["log.level"],
    "log_format": ["log.format"],
}


def settings_from(params: Mapping[str, Any], quiet: bool = False) -> "Settings":
    """Also sets up logging. A `quiet` command logs nothing unless a level is given."""
    from sdcp.cluster import logs
    from sdcp.config.load import Given, build, read

    entries = [Given("log.level", "off", "the default")] if quiet else []
    entries += read(params["config"] and Path(params["config"]), os.environ)
    for setting in params.get("set_") or ():
        key, equals, text = setting.partition("=")
        if not equals:
            raise SdcpError(f"--set needs KEY=VALUE, but {setting!r} has no =")
        entries.append(Given(key.strip(), text, "--set"))
    for name, keys in KEYS.items():
        value = params.get(name)
        if value in (None, False, (), []):
            continue
        if value is True:
            value = not name.startswith("no_")
        elif isinstance(value, tuple):
            value = list(value)
        entries += [Given(key, value, f"--{name.replace('_', '-')}") for key in keys]
    settings = build(entries)
    logs.configure(settings.log)
    return settings
