"""Prediction heads in the verifier's engine, through the whole protocol."""

import pytest

from tests.engines import checkpoints
from tests.engines.checks import (
    OTHER,
    SHORT,
    ask,
    check_fails_when_broken,
    check_parameters,
    check_prompt_logprobs,
    check_rollback,
    check_rules,
    metric,
)
from tests.engines.serving import ORACLE
from tests.support.tiny_models import assert_greedy

pytestmark = [pytest.mark.full, pytest.mark.vllm, pytest.mark.timeout(600)]


def head_counts(api):
    """The tokens that the head has drafted, and how many of those were accepted."""
    return [metric(api, f"sdcp_head_{name}_tokens_total") for name in ("draft", "accepted")]


def test_a_hybrid_with_its_own_head_and_a_remote_drafter(vllm, hybrid):
    api = vllm.serve(hybrid, "--draft", "mtp", "--draft", hybrid, *ORACLE)
    (verifier,) = [each for each in api.alive() if each["role"] == "verifier"]
    assert verifier["engine"].startswith("vllm 0.") and verifier["head"]["name"] == "mtp"
    check_rollback(api, hybrid)
    check_parameters(api, hybrid)
    check_prompt_logprobs(api, hybrid, max_tokens=3)

    before = head_counts(api)[0]
    alone = ask(api, OTHER, sdcp={"drafters": []})
    assert alone["sdcp"]["drafted"] == 0 and head_counts(api)[0] == before
    with_head = ask(api, OTHER, sdcp={"drafters": ["mtp"]})
    assert with_head["sdcp"]["drafted"] == head_counts(api)[0] - before > 0
    assert with_head["ids"] == alone["ids"]
    assert_greedy(hybrid, OTHER, alone["ids"])
    check_fails_when_broken(api, hybrid, vllm.fault, "recurrent", max_tokens=30)


def test_a_trained_eagle3_head_is_accepted(vllm, dense, tmp_path):
    head = checkpoints.eagle3(tmp_path / "head", dense)
    api = vllm.serve(dense, "--draft", head, instances=1)
    check_rollback(api, dense)
    choice = ask(api, SHORT, max_tokens=40, sdcp={"drafters": [str(head)]})
    assert_greedy(dense, SHORT, choice["ids"])
    accepted = choice["usage"]["completion_tokens_details"]["accepted_prediction_tokens"]
    assert accepted >= 5 and choice["sdcp"]["rounds"] <= 36
    assert head_counts(api)[1] >= accepted
    assert api.alive()[0]["head"]["acceptance"] > 0
    assert "with the head" in vllm.run("status", "--url", api.url)
    check_fails_when_broken(api, dense, vllm.fault, "attention", sdcp={"drafters": [str(head)]})


def test_a_dflash_head(vllm, dense, tmp_path):
    head = checkpoints.dflash(tmp_path / "head")
    api = vllm.serve(dense, "--draft", head, instances=1)
    assert all(choice["sdcp"]["drafted"] > 0 for choice in check_rules(api, dense))
    check_fails_when_broken(api, dense, vllm.fault, "attention", sdcp={"drafters": [str(head)]})
