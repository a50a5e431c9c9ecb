"""Real roles over engines that return `DeviceLogits`."""

import threading

import pytest
import torch

from sdcp.engine.torch.logits import PassLogits, deliver
from sdcp.engine.torch.tuned.scorer import TunedScorer
from sdcp.router.request import Speculation
from tests.support.engines import FUSED_PATHS, KERNEL_DEVICES, load_path
from tests.support.rig import read
from tests.support.scores import assert_scores
from tests.support.tiny_models import reference_logits, tiny_model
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


@pytest.mark.parametrize("device", KERNEL_DEVICES)
async def test_roles_on_the_tuned_path_give_the_output_of_the_cpu(
    device, rig, tmp_path, monkeypatch
):
    on_gpu, folder, drafts, draft = (
        device == "cuda",
        tiny_model(tmp_path / "m"),
        [],
        TunedScorer.score_drafting,
    )
    monkeypatch.setattr(
        TunedScorer, "score_drafting", lambda *args: drafts.append(1) or draft(*args)
    )
    if not on_gpu:  # Triton's interpreter cannot run on two threads at once
        lock, run = threading.Lock(), TunedScorer._pass

        def alone(*args):
            with lock:
                return run(*args)

        monkeypatch.setattr(TunedScorer, "_pass", alone)
    most = {"max_tokens": 150 if on_gpu else 5}
    requests = [most, {**most, "sampling": {"seed": 7, "top_p_milli": 900}}]
    await rig.router(always_speculate=True)
    plain = await rig.verifier(load_path(FUSED_PATHS[0], folder))
    expected = [await rig.tokens([3, 1, 4], **request) for request in requests]
    await plain.kill()
    engines = [
        load_path(f"fused-torch:{device}+tuned", folder, device_logits=True) for _ in range(2)
    ]
    verifier = await rig.verifier(engines[0], multi_step_s=1)
    monkeypatch.delattr(PassLogits, "_top")  # no rule may need more than the engine's picks
    assert [await rig.tokens([3, 1, 4], **request) for request in requests] == expected
    assert drafts  # of the verifier's multi-step passes
    drafts.clear()
    await rig.drafter(engines[1], suffix=False)
    assert [await rig.tokens([3, 1, 4], **request) for request in requests] == expected
    accepted = verifier.metric("sdcp_spec_decode_num_accepted_tokens_total")
    assert (
        drafts and accepted >= 0.9 * verifier.metric("sdcp_spec_decode_num_draft_tokens_total") > 0
    )
    prompt = list(range(100 if on_gpu else 6))
    asked = {"max_tokens": 0, "sampling": {"seed": 7}, "options": {"prompt_logprobs": 2}}
    await read(scored := await rig.generate(prompt, **asked))
    assert_scores(scored, prompt, reference_logits(folder, prompt[:-1]), 2, 2e-3)
