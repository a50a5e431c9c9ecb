import contextlib
from dataclasses import replace

import pytest_asyncio

from sdcp.frontend.completion import ServedModel
from sdcp.models import Tokenizer
from tests.api.serving import Cluster, serve
from tests.support.rig import Rig
from tests.support.tiny_tokenizer import TOKENIZER_SIZE, save_tokenizer
from tests.support.toy import ToyScorer, card


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def toy_api(tmp_path_factory):
    """One server on the toy model, with a context of 512, for a module's tests."""
    save_tokenizer(folder := tmp_path_factory.mktemp("toy"))
    async with contextlib.AsyncExitStack() as stack:
        tokenizer = Tokenizer.load(folder)
        own = replace(card(), folder=folder, tokenizer=tokenizer.digest)
        rig = await stack.enter_async_context(Rig(folder, card=own))
        router = (await rig.router()).role
        verifier = await rig.verifier(scorer := ToyScorer(vocab=TOKENIZER_SIZE, context=512))
        model = ServedModel(rig.target, tokenizer)
        api = await stack.enter_async_context(serve(Cluster(rig, router, verifier, model)))
        api.scorer = scorer
        yield api
