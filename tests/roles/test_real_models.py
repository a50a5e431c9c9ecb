"""Through the whole protocol and the real engine, greedy output is that of transformers."""

import numpy as np
import pytest

from sdcp.engine.base import EngineOptions
from sdcp.engine.load import load
from sdcp.models import Tokenizer, locate
from sdcp.router.request import Speculation
from tests.support.rig import read
from tests.support.tiny_models import FAMILIES, assert_greedy, tiny_model

COUNT = 24


class Altered:
    """A draft model whose logits are changed on their way out."""

    def __init__(self, scorer, change):
        self.vocab, self.context = scorer.vocab, scorer.context
        self.block_tokens, self.blocks = scorer.block_tokens, scorer.blocks
        self.release = scorer.release
        self.score = lambda jobs: change(scorer.score(jobs))


async def check_every_drafter(rig, target, draft, prompt):
    cpu = EngineOptions(device="cpu")
    int8 = EngineOptions(device="cpu", dtype="int8")
    random = np.random.default_rng(0)
    await rig.router()
    verifier = await rig.verifier(load(target, cpu))
    drafters = {
        "good": load(draft, int8),
        "random": Altered(load(draft, int8), lambda rows: random.random(rows.shape, np.float32)),
        "wrong": Altered(load(draft, int8), np.negative),
    }
    accepted = {}
    for name, scorer in drafters.items():
        await rig.drafter(scorer, name=name, suffix=False)
        before = verifier.metric("sdcp_spec_decode_num_accepted_tokens_total")
        # A scope of its own keeps each run from reusing the KV of the one before.
        request = {"speculation": Speculation(drafters=(name,)), "scope": name.encode().ljust(16)}
        tokens = await read(await rig.generate(prompt, max_tokens=COUNT, **request))
        accepted[name] = verifier.metric("sdcp_spec_decode_num_accepted_tokens_total") - before
        assert len(tokens) == COUNT
        assert_greedy(target, prompt, tokens)
    assert accepted["good"] >= 5 > accepted["random"] and accepted["wrong"] == 0


@pytest.mark.parametrize("family", FAMILIES)
async def test_6_4_tiny_models_of_every_family(rig, tmp_path, family):
    """The prompt is longer than the sliding windows, so rejections come after they have wrapped."""
    folder = tiny_model(tmp_path / "model", family)
    await check_every_drafter(rig, folder, folder, list(b"Drafts may be wrong."))


@pytest.mark.full
@pytest.mark.models
@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("openai-community/gpt2", "distilbert/distilgpt2"),
    ],
)
async def test_6_4_real_models(rig, target, draft):
    folder = locate(target)
    prompt = Tokenizer.load(folder).encode("The three largest planets in the solar system are")
    await check_every_drafter(rig, folder, locate(draft), prompt)
