"""What the roles tell the router and the operator: status, events and metrics."""

import asyncio
import time

import pytest

from sdcp.protocol.codes import Action
from sdcp.protocol.refs import from_base64url
from sdcp.router import contract
from sdcp.router.request import GenerationFailed, Speculation
from tests.support.cache import until
from tests.support.rig import Rig, read, sent
from tests.support.toy import ToyScorer

PROMPT = [1, 7, 3, 2]
TARGET = ToyScorer()


def wrong(tokens, _limit):
    return [(TARGET.greedy(tokens, 1)[0] + 1) % TARGET.vocab]


async def test_5_1_the_router_answers_status_and_events_with_204(tmp_path):
    async with Rig(tmp_path, extensions=False) as rig:
        router = await rig.router()
        await rig.verifier(ToyScorer())
        await rig.drafter(ToyScorer())
        await rig.tokens(PROMPT, max_tokens=5)
        await until(lambda: sent(router, "POST", "events"))
        answers = {(request.method, reply.status, reply.body) for request, reply in router.traffic}
        assert answers == {("PUT", 204, b""), ("POST", 204, b"")}


@pytest.mark.parametrize(("source", "milli"), [(TARGET.greedy, 1000), (wrong, 0)])
async def test_5_2_a_drafters_status_follows_its_acceptance(rig, source, milli):
    router = await rig.router()
    await rig.verifier(ToyScorer())
    await rig.drafter(source, ttl_ms=1500)
    await rig.tokens(PROMPT, max_tokens=20, speculation=Speculation(m_max=2))
    await until(lambda: any("accept_milli" in s for s in sent(router, "PUT", "status")))
    reports = sent(router, "PUT", "status")
    assert {(s["role"], s["accept_milli"]) for s in reports if "accept_milli" in s} == {(1, milli)}
    assert {s["role"] for s in reports} == {1, 2} and all(s["load"] <= 100 for s in reports)


async def test_5_2_an_event_of_an_unknown_kind_fails_the_session(rig):
    router = await rig.router()
    verifier = await rig.verifier(ToyScorer(delay_s=0.003))
    generation = await rig.generate(PROMPT)
    event = {"session": from_base64url(generation.id), "epoch": 1, "kind": 77}
    event |= {"committed": 0, "digest": bytes(32)}
    await verifier.host.call("router", "POST", f"{router.uri}/events", event)
    with pytest.raises(GenerationFailed, match="77"):
        await read(generation)


async def test_6_5_2_self_decoding_ends_when_the_load_passes_self_load(rig, monkeypatch):
    build = contract.build
    monkeypatch.setattr(contract, "build", lambda *args: build(*args) | {"self_load": 15})
    router = await rig.router()
    verifier = await rig.verifier(ToyScorer(delay_s=0.02), grace_s=600)
    generation = await rig.generate(PROMPT)
    await until(lambda: sent(router, "POST", "events"))
    [event] = sent(router, "POST", "events")
    assert event["kind"] == Action.SWITCH
    assert 0 < event["committed"] == verifier.metric("sdcp_self_decoded_tokens_total")
    assert event["committed"] < generation.contract["max_new"]


async def test_6_5_2_self_decoding_finishes_at_a_stop_token(rig):
    await rig.router()
    verifier = await rig.verifier(ToyScorer())
    greedy = TARGET.greedy(PROMPT, 9)
    expected = greedy[: greedy.index(greedy[-1]) + 1]
    assert await rig.tokens(PROMPT, stop_tokens=(greedy[-1],)) == expected
    await until(lambda: verifier.metric("sdcp_sessions") == 0)
    assert verifier.metric("sdcp_self_decoded_tokens_total") == len(expected)


async def test_8_the_metrics_match_a_scripted_run(rig):
    def two_good_rounds(tokens, limit):
        return TARGET.greedy(tokens, 1) if len(tokens) < len(PROMPT) + 4 else wrong(tokens, limit)

    await rig.router()
    verifier = await rig.verifier(ToyScorer())
    await rig.drafter(two_good_rounds)
    ladder = Speculation(ladder=(Action.REDUCE, Action.SWITCH, Action.SELF_DECODE))
    await rig.tokens(PROMPT, max_tokens=4 + 18 + 5, speculation=ladder)
    assert verifier.metric("sdcp_mean_accepted_length") == 2 / 20
    assert verifier.metric("sdcp_speculation_length_bucket", le="1") == 20
    assert verifier.metric("sdcp_speculation_length_sum") == 20
    for action, count in (("reduce", 1), ("switch", 1), ("self_decode", 1), ("fail", 0)):
        assert verifier.metric("sdcp_escalations_total", action=action) == count
    assert verifier.metric("sdcp_self_decoded_tokens_total") == 5
    assert verifier.metric("sdcp_stale_base_rejections_total") == 0


async def test_a_router_that_was_paused_does_not_blame_its_instances(rig):
    router = await rig.router()
    verifier = await rig.verifier(ToyScorer(), ttl_ms=1500)
    known = router.role.registry.instances[verifier.uri]
    time.sleep(1.6)  # holds the whole event loop
    await asyncio.sleep(0)
    await until(lambda: known.lost or known.expires_at > time.monotonic())
    assert not known.lost
