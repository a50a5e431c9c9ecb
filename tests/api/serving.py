"""A real cluster on tiny models behind the public port, and the official client to call it."""

import contextlib
import shutil
import socket
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import httpx
import openai
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from sdcp.api.options import ApiOptions
from sdcp.api.server import ApiServer
from sdcp.engine.base import EngineOptions
from sdcp.engine.load import load
from sdcp.frontend.completion import ServedModel
from sdcp.models import Tokenizer, describe, locate
from tests.support.cache import until
from tests.support.rig import Rig


def likeness(model, folder, noise=0.06):
    """A copy with disturbed weights, which as a drafter is right about two times in three."""
    shutil.copytree(model, folder)
    generator = torch.Generator().manual_seed(1)
    weights = load_file(model / "model.safetensors")
    for name, weight in sorted(weights.items()):
        if weight.ndim == 2:
            weights[name] = weight + noise * weight.std() * torch.randn(
                weight.shape, generator=generator
            )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def scorer_of(name):
    return load(locate(name), EngineOptions(device="cpu", threads=1, kv_tokens=65_536))


@contextlib.asynccontextmanager
async def cluster_of(target, *drafts, **router_options):
    card = describe(target)
    with tempfile.TemporaryDirectory() as folder:
        async with Rig(Path(folder), card=card) as rig:
            router = (await rig.router(**router_options)).role
            verifier = await rig.verifier(scorer_of(target))
            for index, draft in enumerate(drafts):
                # The rig has room for four trusted drafters.
                await rig.drafter(scorer_of(draft), str(draft), trusted=index < 4, suffix=False)
            model = ServedModel(rig.target, Tokenizer.load(card.folder))
            yield Cluster(rig, router, verifier, model)


class Cluster(NamedTuple):
    rig: Rig
    router: object
    verifier: object
    model: ServedModel


class Output(NamedTuple):
    text: str
    tokens: list
    origins: list
    finish: str
    usage: object


class Api:
    def __init__(self, cluster, server, client, http):
        self.cluster = cluster
        self.server = server
        self.client = client
        self.http = http
        self.model = cluster.model.target.name

    def create(self, prompt, sdcp=None, **request):
        """Greedy and deaf to EOS unless told otherwise. What the client lacks goes in the body."""
        own = {key: request.pop(key) for key in ("stream", "stream_options") if key in request}
        body = {"temperature": 0, "ignore_eos": True, **request}
        body["sdcp"] = {"tokens": True, **(sdcp or {})}
        # The client marks this route as deprecated; its users have not left it.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            create = self.client.completions.create
            return create(model=self.model, prompt=prompt, extra_body=body, **own)

    async def whole(self, prompt, **request):
        reply = await self.create(prompt, **request)
        return _output(reply.choices, reply.usage)

    async def streamed(self, prompt, **request):
        usage = {"include_usage": True}
        stream = await self.create(prompt, stream=True, stream_options=usage, **request)
        *events, last = [event async for event in stream]
        return _output([event.choices[0] for event in events], last.usage)

    async def metrics(self):
        """A function that sums the samples with a name and some labels."""
        page = (await self.http.get("/metrics")).raise_for_status().text
        samples = [s for family in text_string_to_metric_families(page) for s in family.samples]

        def total(name, **labels):
            found = [s for s in samples if s.name == name]
            return sum(s.value for s in found if labels.items() <= s.labels.items())

        total.samples = samples
        return total

    async def idle(self):
        await until(lambda: not self.cluster.router.generations)


def _output(choices, usage):
    tokens = [token for choice in choices for token in choice.sdcp["tokens"]]
    return Output(
        "".join(choice.text for choice in choices),
        [token["id"] for token in tokens],
        [token["origin"] for token in tokens],
        choices[-1].finish_reason,
        usage,
    )


@contextlib.asynccontextmanager
async def serve(cluster, **options):
    listen = socket.create_server(("127.0.0.1", 0))
    registry = cluster.router.metrics
    with mock.patch.object(registry, "register", wraps=registry.register) as register:
        server = ApiServer(cluster.router, [cluster.model], ApiOptions(**options), listen)
    await server.start()
    key = options.get("api_keys", ["unused"])[0]
    transport = openai.DefaultAsyncHttpxClient(trust_env=False)
    client = openai.AsyncOpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=transport
    )
    try:
        async with client, httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=60) as h:
            yield Api(cluster, server, client, h)
    finally:
        await server.close()
        for call in register.call_args_list:  # so that the router can have another server
            registry.unregister(*call.args)
