"""What travels between the roles, and who may send it (sections 5 and 9)."""

import asyncio
import itertools
from collections import Counter
from urllib.parse import quote

import cbor2
import numpy as np
import pytest
from scipy import stats

from sdcp.protocol import log
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import from_base64url
from sdcp.router.request import BadRequest, Speculation
from tests.support import cddl
from tests.support.cache import until
from tests.support.rig import Rig, read, sent
from tests.support.toy import ToyScorer

PROMPT = [5, 7, 7, 2]
KINDS = {
    "sessions": ("session-open", "session-state"),
    "drafter": ("assignment", "session-state"),
    "proposals": ("proposal", "verdict"),
    "output": (None, "output"),
    "policy": ("policy", "session-state"),
    "assignments": ("assignment", None),
    "status": ("status", None),
    "events": ("event", None),
    "x-proposals": ("proposals", "replies"),
    "x-outputs": ("outputs", None),
}
DRAFT_RESOURCES = {name for name in KINDS if not name.startswith("x-")}


def keys(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys, value.values()))
    return set().union(*map(keys, value)) if isinstance(value, list) else set()


async def eventful_session(rig, **extensions):
    """A rule 2 session with a policy, a failover and self-decoding. Returns its log."""
    router = await rig.router(extensions.get("router"))
    on = extensions.get("verifier")
    first = await rig.verifier(ToyScorer(delay_s=0.002), on, prefix="/pool/a")
    await rig.drafter(ToyScorer(sign=-1), extensions=extensions.get("drafter"), suffix=False)
    generation = await rig.generate(PROMPT, max_tokens=260, sampling={"temperature_milli": 500})

    async def replace():
        await rig.verifier(ToyScorer(), on)
        await first.kill()

    faults = {2: lambda: generation.update_sampling({"top_k": 2}), 30: replace}
    assert len(await read(generation, faults)) == 260
    await until(lambda: not router.role.generations)
    ref = f"{rig.cache.uri}/sessions/{generation.id}/log"
    return log.parse((await router.host.cache.read_log(ref)).records)


def messages(nodes):
    for node in nodes:
        for request, response in node.traffic:
            resource = request.path.rpartition("/")[2]
            asked, answered = KINDS.get(resource, (None, None))
            if request.body:
                assert request.headers["content-type"] == "application/sdcp+cbor"
                yield resource, asked, request.body
            if response.status == 200:
                assert response.headers["content-type"] == "application/sdcp+cbor"
                yield resource, answered, response.body


@pytest.mark.parametrize("extensions", [True, False])
async def test_5_2_captured_traffic_fits_the_cddl(tmp_path, extensions):
    async with Rig(tmp_path, extensions) as rig:
        records = await eventful_session(rig)
        captured = list(messages(rig.nodes))
        for _, kind, body in captured:
            cddl.validate(kind, body)
        for record in records:
            cddl.validate("record", cbor2.dumps(record))
        used = {resource for resource, _, _ in captured}
        names = keys([records, *(cbor2.loads(body) for _, _, body in captured)])
        extended = {name for name in names if name.startswith("x_")}
        if extensions:
            assert {"x-proposals", "x-outputs"} <= used and "x_q_sparse" in extended
        else:
            assert used == DRAFT_RESOURCES and not extended and "q_rows" in names
            requests = [request for node in rig.nodes for request, _ in node.traffic]
            assert all(r.method != "DELETE" and "x-" not in r.path[:2] for r in requests)


@pytest.mark.parametrize("plain", ["router", "verifier", "drafter"])
async def test_a_role_without_extensions_works_among_those_with_them(tmp_path, plain):
    async with Rig(tmp_path) as rig:
        await eventful_session(rig, **{plain: False})
        nodes = [node for node in rig.nodes if node.host and not node.host.extensions]
        for _, kind, body in messages(nodes):
            # A status is how extensions are advertised, so it always has them.
            assert kind == "status" or not any(k[:2] == "x_" for k in keys(cbor2.loads(body)))
        assert all(r.status not in (404, 405) for node in nodes for _, r in node.traffic)


RARER_MODES = ("dense", "one-hot", "seeded")


@pytest.mark.parametrize(
    "mode",
    ["sparse", "coupled", *(pytest.param(m, marks=pytest.mark.full) for m in RARER_MODES)],
)
async def test_6_4_sampled_sequences_follow_the_target_through_all_roles(rig, mode):
    target = ToyScorer(vocab=3)
    await rig.router()
    verifier = await rig.verifier(target)
    source = (lambda tokens, limit: [0, 1]) if mode == "one-hot" else ToyScorer(vocab=3, noise=3)
    await rig.drafter(source, suffix=False, sparse_top=0 if mode == "dense" else 2)
    request = {
        "max_tokens": 3,
        "sampling": {"temperature_milli": 3000} | ({"seed": 1} if mode == "seeded" else {}),
        "speculation": Speculation(rule=192 if mode == "coupled" else 2),
    }
    counts = Counter()
    for _ in range(4):
        outputs = await asyncio.gather(*(rig.tokens([0], **request) for _ in range(100)))
        counts.update(map(tuple, outputs))

    def chance(sequence):
        rows = [np.exp(target.logits([0, *sequence[:i]]).astype(float) / 3) for i in range(3)]
        return np.prod([row[token] / row.sum() for row, token in zip(rows, sequence, strict=True)])

    sequences = list(itertools.product(range(3), repeat=3))
    expected = [400 * chance(sequence) for sequence in sequences]
    assert stats.chisquare([counts[s] for s in sequences], expected).pvalue > 1e-6
    accepted = verifier.metric("sdcp_spec_decode_num_accepted_tokens_total")
    assert 100 < accepted < verifier.metric("sdcp_spec_decode_num_draft_tokens_total")


@pytest.mark.parametrize("extensions", [True, False])
async def test_9_an_untrusted_drafter_never_gets_a_rule_2_contract(tmp_path, extensions):
    async with Rig(tmp_path, extensions) as rig:
        await rig.router()
        await rig.verifier(ToyScorer(), grace_s=0.2)
        drafter = await rig.drafter(ToyScorer(), trusted=False)
        await rig.tokens(PROMPT, max_tokens=10)
        await rig.tokens(PROMPT, max_tokens=10, sampling={})
        await rig.tokens(PROMPT, max_tokens=10, sampling={}, speculation=Speculation(rule=2))
        rules = [a["contract"]["rule"] for a in sent(drafter, "POST", "assignments")]
        assert rules == ([1, 192] if extensions else [1])
        with pytest.raises(BadRequest, match="temperature"):
            await rig.generate(PROMPT, sampling={}, speculation=Speculation(rule=1))
        if not extensions:
            with pytest.raises(BadRequest, match="rule 192"):
                await rig.generate(PROMPT, sampling={}, speculation=Speculation(rule=192))
            with pytest.raises(BadRequest, match="logprobs"):
                await rig.generate(PROMPT, options={"logprobs": 1})


async def test_9_a_verifier_with_its_own_list_overrules_the_routers_trust(rig):
    await rig.router()
    verifier = await rig.verifier(ToyScorer(), trusted_drafters=("https://other.invalid",))
    drafter = await rig.drafter(ToyScorer())
    assert len(await rig.tokens(PROMPT, max_tokens=10, sampling={})) == 10
    assert not sent(drafter, "POST", "assignments")
    assert verifier.metric("sdcp_self_decoded_tokens_total") == 10


async def status_of(call):
    try:
        await call
    except Problem as problem:
        return problem.kind or problem.status
    return "ok"


async def test_9_each_resource_refuses_the_roles_that_it_is_not_for(rig):
    router = await rig.router()
    target = ToyScorer()
    verifier = await rig.verifier(target)
    drafter = await rig.drafter(ToyScorer())
    target.gate.clear()
    generation = await rig.generate(PROMPT, max_tokens=10)
    await until(lambda: sent(drafter, "POST", "assignments"))
    session = f"{verifier.uri}/sessions/{generation.id}"
    [opening], [assignment] = (
        sent(verifier, "POST", "sessions"),
        sent(drafter, "POST", "assignments"),
    )
    policy = {"session": opening["session"], "from_round": 9, "sampling": {}}
    event = {"session": opening["session"], "epoch": 1, "kind": 2, "committed": 0}
    event["digest"] = assignment["digest"]
    status = {"instance": drafter.uri, "role": 1, "load": 100, "queue": 9, "ttl_ms": 0}
    calls = [
        ("verifier", "POST", f"{verifier.uri}/sessions", opening),
        ("verifier", "PUT", f"{session}/drafter", assignment),
        ("verifier", "POST", f"{session}/policy", policy),
        ("verifier", "GET", f"{session}/output", None),
        ("verifier", "GET", session, None),
        ("verifier", "DELETE", session, None),
        ("verifier", "DELETE", f"{session}/drafter", None),
        ("verifier", "GET", f"{verifier.uri}/x-metrics", None),
        ("drafter", "POST", f"{drafter.uri}/assignments", assignment),
        ("drafter", "DELETE", f"{drafter.uri}/assignments/{generation.id}", None),
        ("router", "POST", f"{router.uri}/events", event),
        ("router", "PUT", f"{router.uri}/instances/{quote(drafter.uri, safe='')}/status", status),
    ]
    for stranger in (await rig.peer("drafter"), await rig.peer("verifier")):
        for call in calls:
            assert await status_of(stranger.host.call(*call)) == 403, call
    forged = {"session": opening["session"], "epoch": 1, "from": 0, "tokens": [1], "final": False}
    await stranger.host.call("router", "POST", f"{router.uri}/x-outputs", [forged])
    target.gate.set()
    assert await read(generation) == target.greedy(PROMPT, 10)
    assert len(sent(verifier, "PUT", "drafter")) == 3  # the router's, and the two refused


async def hand_driven(rig, rule=1, **options):
    """A session whose drafter is a scripted peer. Returns a function that proposes for it."""
    router = await rig.router()
    verifier = await rig.verifier(ToyScorer(), **options)
    drafter = await rig.peer("drafter")
    generation = await rig.generate(PROMPT, speculation=Speculation(drafters=(), rule=rule))
    [opening] = sent(verifier, "POST", "sessions")
    session = f"{verifier.uri}/sessions/{generation.id}"
    assignment = {name: opening[name] for name in ("session", "epoch", "contract", "prompt")}
    assignment |= {"verifier": verifier.uri, "drafter": drafter.uri, "m_init": 4}
    assignment |= {"round": 0, "committed": 0, "digest": bytes(32)}

    async def assign(**changes):
        told = assignment | changes
        return await router.host.call(
            "verifier", "PUT", f"{session}/drafter", told, reply="session-state"
        )

    state = await assign(x_seq=5)

    async def propose(**changes):
        proposal = {"session": from_base64url(generation.id), "epoch": 1, "drafter": drafter.uri}
        proposal |= {"round": state["round"] + 1, "base": state["committed"], "tokens": [1]}
        proposal["base_digest"] = state["digest"]
        proposal["status"] = {"instance": "d", "role": 1, "load": 0, "queue": 0, "ttl_ms": 1}
        url = f"{verifier.uri}/proposals"
        return await status_of(drafter.host.call("verifier", "POST", url, proposal | changes))

    return generation, drafter, assign, propose


@pytest.mark.parametrize("limit", ["session_rounds_per_s", "drafter_rounds_per_s"])
async def test_9_rounds_are_rate_limited(rig, limit):
    _, _, _, propose = await hand_driven(rig, **{limit: 0.01})
    assert [await propose(base=9999), await propose()] == [Kind.STALE_BASE, 429]


async def test_9_a_drafter_whose_proposals_keep_being_refused_loses_the_session(rig):
    _, _, _, propose = await hand_driven(rig)
    answers = [await propose(tokens=[32]) for _ in range(17)]
    assert answers == [Kind.BAD_PROPOSAL] * 16 + [Kind.NOT_ASSIGNED]


async def test_9_rows_are_fetched_only_from_listed_caches_and_the_sessions_own_scope(rig):
    generation, drafter, _, propose = await hand_driven(rig, rule=2)
    unlisted = await rig.peer("verifier")
    rows = np.full(32, 1 / 32, "<f4").tobytes()
    own, other = (f"{rig.cache.uri}/sessions/{name}/q" for name in (generation.id, "A" * 22))
    for ref in (own, other):
        await drafter.host.cache.put(ref, rows, 10_000)
    for ref in (other, f"{unlisted.uri}/sessions/{generation.id}/q", f"{other}/../../{own[-24:]}"):
        assert await propose(q_rows=ref) == Kind.Q_UNAVAILABLE
    assert await propose(q_rows=own, x_q_sha256=bytes(32)) == Kind.Q_UNAVAILABLE
    assert await propose(x_q_sparse=b"\1\0\0\0") == Kind.BAD_PROPOSAL
    assert await propose(q_rows=own) == "ok"
    assert not unlisted.traffic


async def test_6_1_a_delayed_assignment_cannot_undo_a_later_one(rig):
    _, _, assign, propose = await hand_driven(rig)
    assert await status_of(assign(x_seq=4, drafter="https://earlier.invalid")) == 409
    assert await status_of(assign(x_seq=5, drafter="https://repeated.invalid")) == "ok"
    assert await propose() == "ok"


async def test_6_7_polls_beyond_the_limit_are_refused_at_once(rig):
    generation, _, _, _ = await hand_driven(rig, max_polls=2, poll_s=0.5)
    url = f"{generation.session.verifier.uri}/sessions/{generation.id}/output?from=4000"
    polls = [status_of(rig.router_node.host.call("verifier", "GET", url)) for _ in range(3)]
    assert sorted(await asyncio.gather(*polls), key=str) == [429, "ok", "ok"]
