"""The sampling options on real roles, with the toy model: placement, failover and dead ends."""

import cbor2
import pytest

from sdcp.protocol import log
from sdcp.protocol.contract import OPTION_NAMES
from sdcp.router.owner_log import OwnerLog
from sdcp.router.request import OPEN_SCOPE, BadRequest, GenerationFailed, Speculation
from tests.release.test_stored import FIXTURES
from tests.support.cache import append, until
from tests.support.recovery import PROMPT, holder, slow
from tests.support.rig import read, sent
from tests.support.toy import ToyScorer

OPTIONS = {
    "min_p_micro": 200_000,
    "repetition_milli": 3000,
    "min_tokens": 60,
    "bad_words": [[9], *([a, b] for a in range(32) for b in range(a % 4, 32, 4))],
    "allowed_tokens": list(range(28)),
}
REQUEST = {"max_tokens": 70, "stop_tokens": (3, 4, 5), "sampling": {"seed": 5}, "options": OPTIONS}
ALONE = Speculation(drafters=())


async def lacking(rig, option):
    """A verifier that does not list one option."""
    node = await rig.verifier(slow())
    advertise = node.role._advertise

    def without(status):
        advertise(status)
        status["x_features"].remove(option)

    node.role._advertise = without
    instance = rig.router_node.role.registry.instances[node.uri]
    instance.status["x_features"].remove(option)
    return node


async def test_seeded_text_survives_a_failover_and_another_router(rig):
    second, _ = await rig.router(), await rig.router()
    verifiers = [await rig.verifier(slow()) for _ in range(3)]
    await rig.drafter(ToyScorer(noise=0.7))
    expected = await rig.tokens(PROMPT, speculation=ALONE, **REQUEST)
    begun = await rig.generate(PROMPT, note=b"note", **REQUEST)
    await anext(aiter(begun))
    await holder(begun, verifiers).kill()
    await until(lambda: begun.session.epoch == 2)
    adopted = await second.role.adopt(begun.id, OPEN_SCOPE)
    await until(lambda: adopted.session.epoch)
    await holder(adopted, verifiers).kill()
    assert await read(adopted) == expected
    [last] = [node for node in verifiers if not node.killed]
    assert sent(last, "POST", "sessions")[-1]["x_options"] == OPTIONS


@pytest.mark.parametrize("option", OPTIONS)
async def test_a_verifier_that_lacks_an_option_never_gets_the_request(rig, option):
    await rig.router()
    old, request = await lacking(rig, option), REQUEST | {"options": {option: OPTIONS[option]}}
    with pytest.raises(BadRequest, match=f"is needed: {OPTION_NAMES.get(option, option)}$"):
        await rig.generate(PROMPT, **request)
    able = await rig.verifier(scorer := slow())
    expected = await rig.tokens(PROMPT, **request)
    assert expected != await rig.tokens(PROMPT, **request | {"options": {}})

    scorer.gate.clear()
    generation = await rig.generate(PROMPT, **request)
    await able.kill()
    scorer.gate.set()
    await until(lambda: rig.router_node.role.registry.instances[able.uri].lost)
    await rig.verifier(slow())
    assert await read(generation) == expected
    assert not any("x_options" in opening for opening in sent(old, "POST", "sessions"))


@pytest.mark.parametrize("rule", [1, 2, 192])
async def test_a_drafter_with_the_targets_model_is_always_right(rig, rule, longest_drafts):
    await rig.router()
    verifier = await rig.verifier(ToyScorer())
    await rig.drafter(ToyScorer(), suffix=False)
    sampling = {"seed": 5, "temperature_milli": 0 if rule == 1 else 1000}
    await rig.tokens(PROMPT, speculation=Speculation(rule=rule), **REQUEST | {"sampling": sampling})
    drafted = verifier.metric("sdcp_spec_decode_num_draft_tokens_total")
    assert verifier.metric("sdcp_spec_decode_num_accepted_tokens_total") >= drafted - 1 > 20


async def test_a_dead_end_fails_its_request_alone(rig):
    router = await rig.router()
    for _ in range(2):
        await rig.verifier(ToyScorer())
    await rig.drafter(ToyScorer(noise=1))
    other = await rig.generate(PROMPT, max_tokens=40)
    options = {"allowed_tokens": [4], "bad_words": [[4, 4, 4]]}
    generation, tokens = await rig.generate(PROMPT, max_tokens=9, options=options), []
    with pytest.raises(GenerationFailed, match="bad_words forbids every token"):
        async for chunk in generation:
            tokens += chunk.tokens
    assert tokens == [4, 4]
    assert await read(other) == ToyScorer().greedy(PROMPT, 40)
    assert not router.metric("sdcp_failovers_total")


@pytest.mark.parametrize(
    ("options", "number"), [({"logprobs": 1}, 1), ({"logprobs": 1, "min_tokens": 3}, 2)]
)
async def test_only_later_options_keep_a_released_router_from_adopting(rig, options, number):
    """It reads only format 1, and does not look for an option's name in a verifier's features."""
    router = await rig.router()
    await rig.verifier(slow())
    begun = await rig.generate(PROMPT, max_tokens=999, options=options, note=b"note")
    adopted = await router.role.adopt(begun.id, OPEN_SCOPE)
    ref = OwnerLog(router.host, adopted.session.id, OPEN_SCOPE).ref
    records = log.parse((await router.host.cache.read_log(ref)).records)
    assert len(records) > 1
    assert {cbor2.loads(record["x_owner"])["format"] for record in records} == {number}


async def test_an_owner_log_of_format_2_opens(rig):
    host = (await rig.router()).host
    ref = f"{rig.cache.uri}/sessions/72x4xhl4_E9ZM5ekbhziCQ/log"
    stored = (FIXTURES / "owner-log-v2.cbor").read_bytes()
    await append(host.cache, ref, stored, await host.cache.create_log(ref))
    spec = await OwnerLog(host, bytes(range(16)), OPEN_SCOPE).look_up()
    assert spec.request.options == {
        "min_p_micro": 100,
        "repetition_milli": 1100,
        "min_tokens": 4,
        "bad_words": [[5], [6, 7]],
        "allowed_tokens": [3, 5, 6, 7],
    }
