"""Real roles over engines that return `DeviceLogits`."""

import pytest
import torch

from sdcp.engine.torch.logits import deliver
from sdcp.router.request import Speculation
from tests.support.toy import ToyScorer


class OnDevice(ToyScorer):
    def score(self, jobs):
        return deliver(torch.from_numpy(super().score(jobs)), keep_on_device=True)


@pytest.fixture(autouse=True)
def rows_have_a_rest(monkeypatch):
    monkeypatch.setattr("sdcp.engine.torch.logits.TOP_TOKENS", 6)


async def test_every_rule_gives_the_targets_output(rig):
    prompt, seeded = [3, 1, 4], {"max_tokens": 40, "sampling": {"seed": 7}}
    await rig.router()
    plain = await rig.verifier(ToyScorer())
    greedy, coupled = ToyScorer().greedy(prompt, 40), await rig.tokens(prompt, **seeded)
    await plain.kill()
    verifier = await rig.verifier(OnDevice())
    await rig.drafter(OnDevice(noise=0.7), suffix=False)
    for request, expected in [
        (seeded, coupled),
        ({"max_tokens": 40}, greedy),
        ({"max_tokens": 40, "speculation": Speculation(rule=2)}, greedy),
    ]:
        before = verifier.metric("sdcp_spec_decode_num_accepted_tokens_total")
        assert await rig.tokens(prompt, **request) == expected
        assert verifier.metric("sdcp_spec_decode_num_accepted_tokens_total") > before
