"""Verifiers that run one model in different precisions never continue each other's sessions."""

import pytest

from sdcp.router.request import OPEN_SCOPE, GenerationFailed
from tests.support.cache import until
from tests.support.recovery import GREEDY, PROMPT, records
from tests.support.rig import read, sent
from tests.support.toy import ToyScorer, rounded

COUNT = 30


async def test_an_adopting_router_waits_for_the_precision_that_began_the_session(rig):
    hasty, patient = await rig.router(recovery_s=0.1), await rig.router()
    first = await rig.router()
    dying = await rig.verifier(rounded("stored", delay_s=0.03))
    begun = await rig.generate(PROMPT, max_tokens=COUNT, note=b"")
    await until(lambda: begun.session.committed)
    await dying.kill()
    await first.kill()
    other = await rig.verifier(rounded("int8", noise=1))
    with pytest.raises(GenerationFailed, match=r"needs .* precision stored, .* precision int8$"):
        await read(await hasty.role.adopt(begun.id, OPEN_SCOPE))
    adopted = await patient.role.adopt(begun.id, OPEN_SCOPE)
    await rig.verifier(rounded("stored"))
    assert await read(adopted) == GREEDY[:COUNT]
    assert not sent(other, "POST", "/sessions")


async def test_a_verifier_refuses_another_precision_from_a_router_that_knows_of_none(rig):
    await rig.router(extensions=False)
    dying = await rig.verifier(rounded("stored", delay_s=0.03), ttl_ms=600)
    await rig.drafter(ToyScorer(noise=2))  # without one, such a router leaves the verifier waiting
    generation = await rig.generate(PROMPT, max_tokens=COUNT)
    await until(lambda: generation.session.committed)
    await dying.kill()
    other = await rig.verifier(rounded("int8", noise=1))
    await until(lambda: other.traffic)
    assert other.traffic[0][1].status == 409
    await rig.verifier(rounded("stored"))
    assert await read(generation) == GREEDY[:COUNT]
    stated = [each.get("x_precision") for each in await records(rig, generation)]
    assert list(filter(None, stated)) == ["stored"] * 2
