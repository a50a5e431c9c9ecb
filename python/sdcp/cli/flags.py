"""The flags that commands share. Most set keys of the configuration, which checks their text."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from sdcp.errors import SdcpError

if TYPE_CHECKING:
    from sdcp.config.settings import Settings

Command = TypeVar("Command", bound=Callable[..., object])

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Url = Annotated[str | None, typer.Option("--url", metavar="URL", help="The API's.")]
Target = Annotated[str | None, typer.Argument(metavar="MODEL", help="The same as --target.")]


class Flag:
    """A flag's help, and the keys that it sets. One without a metavar takes no value."""

    def __init__(self, metavar: str | None, text: str, *keys: str, kind: Any = str) -> None:
        self.metavar, self.text, self.keys, self.kind = metavar, text, keys, kind

    def parameter(self, name: str) -> inspect.Parameter:
        """The parameter that makes typer offer this flag."""
        option = typer.Option(_spelt(name), metavar=self.metavar, help=self.text)
        kind, default = (self.kind | None, None) if self.metavar else (bool, False)
        annotation = Annotated[kind, option]  # type: ignore[valid-type]
        keyword = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(name, keyword, default=default, annotation=annotation)


def _engines(field: str) -> tuple[str, str]:
    return f"engine.{field}", f"draft_engine.{field}"


FLAGS = {
    "config": Flag("FILE", "A TOML file; else $SDCP_CONFIG.", kind=Path),
    "set": Flag("KEY=VALUE", "Any key of the configuration. Repeats.", kind=list[str]),
    "target": Flag("MODEL", "The target: a hub name, a folder or a GGUF file.", "target"),
    "draft": Flag("MODEL", "A model, head, URL, suffix or none. Repeats.", "draft", kind=list[str]),
    "adapter": Flag("NAME=LORA", "A LoRA adapter to serve. Repeats.", "adapters", kind=list[str]),
    "head": Flag("HEAD", "A prediction head: mtp, or an EAGLE-3 or DFlash checkpoint.", "head"),
    "served_name": Flag("NAME", "What clients call the target.", "served_name"),
    "revision": Flag("REV", "The target's branch, tag or commit on the hub.", "revision"),
    "max_model_len": Flag("N", "Caps the context, as in 8192 or 32K.", "max_model_len"),
    "chat_template": Flag("FILE", "In place of the target's own.", "chat_template"),
    "generation_config": Flag(
        "MODE", "auto applies the target's sampling defaults.", "generation_config"
    ),
    "reasoning": Flag("MODE", "separate, or inline in the content.", "reasoning"),
    "special_tokens_in_text": Flag(
        None, "Let messages spell special tokens.", "special_tokens_in_text"
    ),
    "engine": Flag("ENGINE", "builtin, llama.cpp, vllm or MODULE:CLASS.", *_engines("factory")),
    "draft_engine": Flag("ENGINE", "Another one for draft models.", "draft_engine.factory"),
    "engine_arg": Flag("OPTION", "For llama.cpp or vLLM. Repeats.", "engine.args", kind=list[str]),
    "draft_engine_arg": Flag(
        "OPTION", "The same for draft models.", "draft_engine.args", kind=list[str]
    ),
    "device": Flag("DEVICE", "auto, cpu, cuda or cuda:N.", *_engines("device")),
    "dtype": Flag("DTYPE", "auto, float32, bfloat16, float16 or int8.", "engine.dtype"),
    "draft_dtype": Flag("DTYPE", "For draft models; int8 by default.", "draft_engine.dtype"),
    "threads": Flag("N", "CPU threads; every core by default.", *_engines("threads")),
    "tensor_parallel": Flag("N", "Split the target N ways.", "engine.tensor_parallel"),
    "no_extensions": Flag(None, "Speak only the draft.", "extensions"),
    "host": Flag("HOST", "The API's address; 127.0.0.1 by default.", "api.host"),
    "port": Flag("PORT", "The API's port; 8000 by default.", "api.port"),
    "api_key": Flag("KEY", "Repeats. $SDCP_API_KEYS stays out of ps.", "api.keys", kind=list[str]),
    "cors_origin": Flag(
        "ORIGIN",
        "A site whose pages may call the API. Repeats.",
        "api.cors_origins",
        kind=list[str],
    ),
    "state_dir": Flag("DIR", "Holds commit logs and sockets.", "state_dir"),
    "verifiers": Flag("N", "How many verifiers; 1 by default.", "verifiers"),
    "processes": Flag(None, "A process for each instance.", "processes"),
    "ca": Flag("FILE", "The authority's certificate.", "node.ca"),
    "cert": Flag("FILE", "This instance's certificate, with its URI.", "node.cert"),
    "key": Flag("FILE", "Its key; by default beside the certificate.", "node.key"),
    "listen": Flag("HOST:PORT", "By default those of its URI.", "node.listen"),
    "router": Flag("URI", "A router to report to. Repeats.", "node.routers", kind=list[str]),
    "peer": Flag("URI", "Another host's cache daemon. Repeats.", "cache.peers", kind=list[str]),
    "metrics_port": Flag("PORT", "Serves /metrics in plain HTTP.", "metrics.port"),
    "log_level": Flag("LEVEL", "debug, info, warning, error or off.", "log.level"),
    "log_format": Flag("FORMAT", "text or json.", "log.format"),
    "temperature": Flag("T", "0 is greedy.", kind=float),
    "top_k": Flag("K", "0 keeps every token.", kind=int),
    "top_p": Flag("P", "1 keeps every token.", kind=float),
    "min_p": Flag("P", "0 keeps every token.", kind=float),
    "repetition_penalty": Flag("R", "1 is none.", kind=float),
    "seed": Flag("S", "Makes sampling repeat.", kind=int),
}
API = ("host", "port", "api_key", "cors_origin")
CLIENT = ("port", "state_dir", "api_key")
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
MODEL = ("revision", "max_model_len")
PROMPTS = ("chat_template", "special_tokens_in_text")
ANSWERS = ("generation_config", "reasoning")
NODE = ("ca", "cert", "key", "listen", "state_dir")
ENGINES = (
    *("engine", "draft_engine", "engine_arg", "draft_engine_arg"),
    *("device", "dtype", "draft_dtype", "threads", "tensor_parallel"),
)
SERVER = ("metrics_port", "log_level", "log_format", "config", "set")


def takes(*names: str) -> Callable[[Command], Command]:
    """Adds these of `FLAGS` to a command, which receives them in its `**flags`."""

    def add(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        shared = (FLAGS[name].parameter(name) for name in names)
        command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        return command

    return add


def with_target(flags: Mapping[str, Any], model: str | None) -> dict[str, Any]:
    """The flags, with a command's MODEL as their --target."""
    if model is not None and flags["target"] not in (None, model):
        raise SdcpError(f"the target is given twice: as {model}, and as --target {flags['target']}")
    return {**flags, "target": flags["target"] if model is None else model}


def given(flags: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of these flags that were given, as they are spelt."""
    return [_spelt(name) for name in names if flags[name] not in (None, False, [])]


def settings_from(flags: Mapping[str, Any], quiet: bool = False) -> "Settings":
    """Loads the settings, and sets up logging. A `quiet` command logs nothing unless asked to."""
    from sdcp.cluster import logs
    from sdcp.config.load import Given, build, read

    entries = [Given("log.level", "off", "the default")] if quiet else []
    entries += read(flags["config"], os.environ)
    for setting in flags.get("set") or ():
        key, equals, text = setting.partition("=")
        if not equals:
            raise SdcpError(f"--set needs KEY=VALUE, but {setting!r} has no =")
        entries.append(Given(key.strip(), text, "--set"))
    for name in filter(flags.__contains__, FLAGS):  # in this order, so --draft-engine has its way
        if (value := flags[name]) not in (None, False, []):
            value = not name.startswith("no_") if value is True else value
            entries += [Given(key, value, _spelt(name)) for key in FLAGS[name].keys]
    settings = build(entries)
    logs.configure(settings.log)
    return settings


def _spelt(name: str) -> str:
    return "--draft" if name == "head" else f"--{name.replace('_', '-')}"
