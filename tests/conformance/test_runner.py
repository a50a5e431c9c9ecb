"""The checker passes sound roles, and ends in good time whatever the subject does."""

import asyncio

import pytest

from sdcp.conformance.runner import run, select
from sdcp.errors import SdcpError
from sdcp.transport.base import Response
from tests.support.conformance import VOCAB, report_to_checker, subject, unused_uri
from tests.support.rig import Rig
from tests.support.toy import ToyScorer


def not_passed(results):
    return [result for result in results if result.outcome != "pass"]


@pytest.mark.parametrize("extensions", [True, False])
async def test_our_verifier_passes_every_check(tmp_path, extensions):
    async with Rig(tmp_path, extensions) as rig:
        router = report_to_checker(rig)
        node = await rig.verifier(ToyScorer(vocab=VOCAB), prefix="/a/b", ttl_ms=3000, grace_s=0.5)
        results = await run(subject(rig, "verifier", node, router=router))
        assert not_passed(results) == []
        assert [result.name for result in results] == list(select("verifier"))
        assert node.metric("sdcp_sessions") == 0


@pytest.mark.parametrize("extensions", [True, False])
async def test_our_drafter_passes_every_check(tmp_path, extensions):
    async with Rig(tmp_path, extensions) as rig:
        router = report_to_checker(rig)
        node = await rig.drafter(ToyScorer(vocab=VOCAB), ttl_ms=3000, suffix=False)
        results = await run(subject(rig, "drafter", node, router=router, vocab=VOCAB, quiet_s=0.25))
        assert not_passed(results) == []
        assert [result.name for result in results] == list(select("drafter"))


async def test_a_drafter_without_a_model_fails_nothing(tmp_path):
    async with Rig(tmp_path) as rig:
        node = await rig.drafter("suffix", target_vocab=VOCAB)
        results = await run(subject(rig, "drafter", node), ["5.2", "6.1", "6.4"])
    assert [(r.section, r.outcome) for r in not_passed(results)] == [
        ("6.1", "skip"),
        ("6.4", "skip"),
    ]


async def test_a_verifier_that_distrusts_the_checker_skips_rule_2(tmp_path):
    async with Rig(tmp_path) as rig:
        node = await rig.verifier(ToyScorer(vocab=VOCAB), trusted_drafters=())
        results = await run(subject(rig, "verifier", node), ["6.4"])
    outcomes = {(result.name[:10], result.outcome) for result in results}
    assert outcomes == {("6.4 rule 1", "pass"), ("6.4 rule 2", "skip")}


@pytest.mark.parametrize("missing", ["verifier", "cache"])
async def test_an_endpoint_that_cannot_be_reached_is_named(tmp_path, missing):
    async with Rig(tmp_path) as rig:
        node, nowhere = await rig.peer("verifier"), unused_uri()
        change = {"uri": nowhere} if missing == "verifier" else {"caches": (nowhere,)}
        with pytest.raises(SdcpError, match=f"cannot reach the {missing} at {nowhere}.*refused"):
            await run(subject(rig, "verifier", node, **change))


@pytest.mark.full
async def test_a_subject_that_stops_answering_ends_the_run(tmp_path):
    async def hang(request, _handle):
        if request.method != "GET":
            await asyncio.Event().wait()
        return Response(404, {})

    async with Rig(tmp_path) as rig:
        node = await rig.peer("verifier")
        node.intercept = hang
        results = await run(subject(rig, "verifier", node, timeout_s=1.5))
    assert results[0].outcome == "fail" and "no response" in results[0].reason
    assert results[-1].reason == "the verifier stopped answering"
    assert "pass" not in {result.outcome for result in results}


async def test_a_subject_that_answers_nonsense_passes_nothing(tmp_path):
    async def babble(_request, _handle):
        return Response(200, {"content-type": "application/sdcp+cbor"}, b"\xa1\x61a")

    async with Rig(tmp_path) as rig:
        node = await rig.peer("verifier")
        node.intercept = babble
        results = await run(subject(rig, "verifier", node), ["4", "6.1", "6.3", "7"])
    assert {result.outcome for result in results} == {"fail", "skip"}


def test_a_section_selects_its_subsections_only():
    assert {name.split()[0] for name in select("verifier", ["6.5"])} == {"6.5.1", "6.5.2"}
    assert list(select("drafter", ["6.2 keeps to m_c"])) == ["6.2 keeps to m_cap"]
