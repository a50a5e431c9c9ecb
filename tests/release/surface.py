"""Collects the public surface of the code under test, as lines of text.

`python -m tests.release.surface` prints them. Only `commands` and `routes` reach into internals.
"""

import asyncio
import inspect
import json
import re
import tempfile
import typing
from pathlib import Path

import httpx
import numpy as np
import typer.main
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file

import sdcp
import sdcp.engine.base
from sdcp.api.http.access import Refusals
from sdcp.api.options import ApiOptions
from sdcp.api.server import application
from sdcp.cli.commands import app as command_line
from sdcp.frontend.jobs import Jobs
from sdcp.frontend.prepare import Preparer
from sdcp.transport.base import Identity, Request
from tests.support.commands import ROOT, Api, Shell, free_ports
from tests.support.rig import Rig
from tests.support.tiny_tokenizer import TOKENIZER_SIZE, save_tokenizer
from tests.support.toy import ToyScorer

# The cache daemon and the metrics port have no table of routes, so these paths are tried.
CACHE_PATHS = (
    "sessions/{}",
    "sessions/{}/log",
    "sessions/{}/{}",
    "scopes/{}",
    "scopes/{}/{}",
    "x_appends",
    "x_present",
)
METRICS_PORT_PATHS = ("/metrics", "/live", "/ready")


def commands(command=None, path="sdcp"):
    command = command or typer.main.get_command(command_line)
    yield f"command {path}"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for place, argument in enumerate(arguments, 1):
        yield f"argument {path} {place}" + " required" * argument.required
    for option in command.params:
        if option not in arguments:
            form = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
            for flag in (*option.opts, *option.secondary_opts):
                yield f"flag {path} {flag}{form}" + " required" * option.required
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def keys():
    """The documented keys, which the configuration's own tests hold equal to the accepted ones."""
    page = (ROOT / "docs/configuration.md").read_text().partition("\n## Keys\n")[2]
    for key in re.findall(r"^\| `([a-z0-9_.]+)` \|", page, re.MULTILINE):
        yield f"key {key}"
        kind = sdcp.Settings
        for part in key.split("."):
            kind = typing.get_type_hints(kind).get(part)
        for table in filter(inspect.isclass, typing.get_args(kind)):
            if table.__module__.startswith("sdcp."):
                yield from (f"key {key}.{name}" for name in inspect.signature(table).parameters)


def variables():
    """Those that the docs offer to users and the source names."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    docs = "".join(page.read_text() for page in pages)
    source = "".join(file.read_text() for file in Path(sdcp.__file__).parent.rglob("*.py"))
    for name in re.findall(r"\b(?:SDCP|XDG|HF)_[A-Z_]+\b", docs):
        if name in source:
            yield f"variable {name}"


def signature(function, bound=False):
    """Names, kinds and which have defaults. Annotations are left out, as they name internals."""
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    bare = [each.replace(annotation=each.empty) for each in parameters]
    bare = [each if each.default is each.empty else each.replace(default=...) for each in bare]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=...")


def definition(name, function, bound=False):
    waits = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return f"python {'async ' * waits}{name}{signature(function, bound)}"


def described(name, thing):
    if not inspect.isclass(thing):
        yield definition(name, thing) if inspect.isfunction(thing) else f"python {name}"
        return
    if issubclass(thing, Exception):
        bases = (base.__name__ for base in thing.__mro__[1:] if base not in Exception.__mro__[1:])
        yield from (f"python {name} is a {base}" for base in bases)
    elif typing.Protocol in thing.__bases__:
        yield f"python {name}"
    else:
        yield definition(name, thing)
    special = r"__(a?enter|a?exit|a?iter|len|getitem|array|call)__"
    for owner in (each for each in thing.__mro__ if each.__module__.startswith("sdcp.")):
        for member, value in vars(owner).items():
            if member.startswith("_") and not re.fullmatch(special, member):
                continue
            if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
                function = getattr(thing, member)
                yield definition(f"{name}.{member}", function, inspect.isfunction(value))
            elif inspect.isdatadescriptor(value) or hasattr(value, "attrname"):
                yield f"python {name}.{member}"


def python():
    for name in sdcp.__all__:
        yield from described(f"sdcp.{name}", getattr(sdcp, name))
    base = sdcp.engine.base
    defined = re.findall(
        r"^(?:class |def )?([A-Za-z]\w*)(?:[(:]| =)", inspect.getsource(base), re.M
    )
    for name in getattr(base, "__all__", defined):
        yield from described(f"sdcp.engine.base.{name}", getattr(base, name))


async def routes(folder):
    lines = []
    async with Rig(folder) as rig:
        nodes = {
            "router": await rig.router(),
            "verifier": await rig.verifier(ToyScorer()),
            "drafter": await rig.drafter("suffix"),
        }
        for role, node in nodes.items():
            for path, methods in node.role.handle.__self__._by_path.items():
                lines += (f"route {role} {method} /{path}" for method in methods)

        for path in CACHE_PATHS:
            peer = Identity("cache" if path.startswith("x_") else "router", nodes["router"].uri)
            request = Request("PATCH", path.replace("{}", "x"), "", {}, b"", peer)
            allowed = (await rig.cache.role.handle(request)).headers.get("allow", "")
            lines += (f"route cache {method} /{path}" for method in re.findall(r"\w+", allowed))

        router = nodes["router"].role
        app = application(
            Jobs(Preparer(router, [], 1)), ApiOptions(), True, Refusals(router.metrics)
        )
        while not hasattr(app, "routes"):
            app = app.app
        for route in app.routes:
            path = re.sub(r"{.*?}", "{}", route.path)
            lines += (f"route api {method} {path}" for method in route.methods)
    return lines


def engine(_folder, _options):
    """Stands in for the built-in engine, which takes seconds to import."""
    return ToyScorer(vocab=TOKENIZER_SIZE)


def metrics(source, page):
    for family in text_string_to_metric_families(page):
        if not family.name.endswith("_created"):
            yield f"metric {source} {family.name} {family.type}"
            for sample in family.samples:
                yield from (f"label {source} {family.name} {label}" for label in sample.labels)


def served(folder, draft_url):
    """What `sdcp serve` shows on its metrics ports and its API's, after a request and an error."""
    model = folder / "model"
    model.mkdir()
    save_tokenizer(model)
    sizes = {"vocab_size": TOKENIZER_SIZE, "max_position_embeddings": 256}
    (model / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    save_file({"weight": np.zeros(1, np.float32)}, model / "model.safetensors")
    port, *ports = free_ports(6)
    config = folder / "sdcp.toml"
    config.write_text(f'target = "{model}"\ndraft = ["{model}", "{draft_url}"]\n')
    lines = []
    with Shell(folder) as shell:
        flags = ["--state-dir", folder / "state", "--metrics-port", ports[0]]
        flags += ["--engine", "tests.release.surface:engine"]
        environ = {"SDCP_CONFIG": str(config), "SDCP_API_PORT": str(port)}
        api = Api(port, shell.daemon("serve", *flags, environ=environ))
        with api.http:
            api.wait(3).complete(prompt="hello", max_tokens=40, temperature=0)
            api.http.get("/v1/models/missing")
            lines += metrics("api", api.http.get("/metrics").text)
        lines.append("variable SDCP_API_PORT")  # it stands for the variable of every key
        roster = json.loads((folder / "state/cluster.json").read_text())["instances"]
        with httpx.Client(trust_env=False, verify=False) as http:
            for each, instance in zip(ports, roster, strict=True):
                for path in METRICS_PORT_PATHS:
                    response = http.get(f"http://127.0.0.1:{each}{path}")
                    if response.status_code != 404:
                        lines.append(f"route metrics-port GET {path}")
                    if path == "/metrics":
                        lines += metrics(instance["role"], response.text)
    return lines


async def collect():
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        # Nothing listens at the draft server's port: its metrics are there all the same.
        running = served(Path(one), f"http://127.0.0.1:{free_ports(1)[0]}/v1")
        return {*commands(), *keys(), *variables(), *python(), *running, *await routes(Path(other))}


if __name__ == "__main__":
    print(*sorted(asyncio.run(collect())), sep="\n")
