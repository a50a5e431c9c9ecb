"""What keeps a comparison with other servers fair: counting, timing, tuning and ranking."""

from pathlib import Path

import pytest

from bench.client import read_run
from bench.contenders import ALONE, OURS, Contenders
from bench.peers.llama_server import tune_drafting
from bench.workload import Prompt, Run, prompt_of_length
from sdcp.errors import SdcpError


def event(text, finish_reason=None, **members):
    return {"choices": [{"text": text, "finish_reason": finish_reason, **members}]}


def usage(tokens, cached=0):
    details = {"cached_tokens": cached}
    return {"usage": {"completion_tokens": tokens, "prompt_tokens_details": details}}


def test_an_event_a_token_counts_the_stop_token_but_not_the_closing_event():
    events = [event("a"), event(" long"), event(""), event("", "stop") | usage(3, cached=7)]
    assert read_run(enumerate(events)) == Run([(0, 1), (1, 1), (2, 1)], cached=7)


def test_several_tokens_an_event_are_shared_out_by_text():
    events = [event("a"), event("b" * 20), event("c" * 10, "length"), {"choices": []} | usage(9)]
    assert read_run(enumerate(events)).deliveries == [(0, 1), (1, 5), (2, 3)]


def test_listed_tokens_are_counted_as_they_are():
    events = [event("long", sdcp={"tokens": [1]}), event("", sdcp={"tokens": [2, 3]}) | usage(3)]
    assert read_run(enumerate(events)).deliveries == [(0, 1), (1, 2)]


@pytest.mark.parametrize("events", [[event("a")], [event("a"), {"error": "full"}], []])
def test_a_stream_that_cannot_be_counted_is_refused(events):
    with pytest.raises(SdcpError):
        read_run(enumerate(events))


def test_steady_decoding_leaves_out_a_late_prefill_however_rounds_are_sent():
    by_round = Run([(1.0, 1), (5.0, 3), (6.0, 2)])
    by_token = Run([(1.0, 1), (4.998, 1), (4.999, 1), (5.0, 1), (5.999, 1), (6.0, 1)])
    for run in (by_round, by_token):
        assert (run.steady().tokens, run.steady().tokens_per_s) == (6, 2)
    assert Run([(1.0, 1)]).steady().decoded == 0


def test_a_joined_prompt_has_its_length_and_ends_as_a_real_one():
    prompts = [Prompt("", [1, 2]), Prompt("", [3, 4, 5]), Prompt("", [6])]
    assert prompt_of_length(prompts, 6, 1) == [6, 1, 2, 3, 4, 5]
    assert prompt_of_length(prompts, 2, 1) == [4, 5]
    assert len(prompt_of_length(prompts, 50, 7)) == 50


def test_the_trial_joins_the_best_draft_model_and_length_with_n_grams():
    tried = []

    def rate(settings):
        tried.append(settings)
        return sum(part in settings for part in ("b.gguf", "draft-n-max 5", "ngram-mod,draft"))

    assert rate(tune_drafting(rate, "-fa on", [Path("a.gguf"), Path("b.gguf")], False)) == 3
    assert len(tried) - 1 == len(set(tried))


def test_ours_is_ranked_against_the_fastest_peer_of_its_kind(capsys):
    field = Contenders(None, peers={"slow": True, "fast": True, "bare": False})
    rates = {OURS: [8, 12], ALONE: [3, 3], "slow": [2, 2], "fast": [4, 4], "bare": [1, 2]}
    field.report("tokens/s", rates)
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "sdcp against the fastest peer (fast): 2.50 (2.00 to 3.00)",
        "sdcp, no drafter against the fastest peer (bare): 2.25 (1.50 to 3.00)",
    ]
