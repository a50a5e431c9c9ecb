"""Our roles with a peer that shares no code with them, on a real model checked by transformers."""

import ast
import asyncio
import random
from pathlib import Path

import cbor2
import pytest
import torch

from sdcp.engine.base import EngineOptions
from sdcp.engine.load import load
from sdcp.models import describe
from sdcp.router.registry import Peer
from sdcp.router.request import Speculation
from tests.interop import peer_maths as maths
from tests.interop.peer_http import Http
from tests.interop.peer_roles import Drafter, Router
from tests.support.rig import Rig
from tests.support.tiny_models import NEAR_TIE, assert_greedy, reference_logits, tiny_model

PROMPT = list(b"Two parties, one draft.")
TOKENS = 48
PROFILES = {
    "greedy": None,
    "seeded": {"seed": 7},
    "seeded-cut": {"temperature_milli": 1400, "top_k": 24, "top_p_milli": 850, "seed": 2**63 + 5},
}
each_profile = pytest.mark.parametrize("sampling", PROFILES.values(), ids=PROFILES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on so small a model, more threads only wait for each other
    yield tiny_model(tmp_path_factory.mktemp("target"))
    torch.set_num_threads(threads)


@pytest.fixture
async def rig(tmp_path, folder):
    async with Rig(tmp_path, card=describe(folder)) as rig:
        yield rig


def engine(folder):
    return load(folder, EngineOptions(threads=1, kv_tokens=1024))


def blurred(rows, seed):
    """Logits of a draft model that agrees with the target about half of the time."""
    noise = random.Random(seed)
    return [[logit + noise.gauss(0, 1.2) for logit in row] for row in rows]


class BlurredEngine:
    def __init__(self, folder):
        self._engine = engine(folder)

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def score(self, jobs):
        logits = self._engine.score(jobs)
        if len(logits):
            logits[:] = blurred(logits.tolist(), jobs[0].start)
        return logits


def peer(rig, role):
    listener, uri, files = rig.authority.endpoint(role)
    return Http(listener, uri, files.ca, files.cert, files.key)


def peer_drafter(rig, http):
    def model(tokens):
        return blurred(reference_logits(rig.card.folder, tokens)[-1:].tolist(), len(tokens))

    return Drafter(http, rig.cache.uri, model)


def contract_for(rig, sampling):
    return {
        "target": rig.card.weights,
        "tokenizer": rig.card.tokenizer,
        "rule": 2 if sampling else 1,
        "m_max": 4,
        "max_new": TOKENS,
        "stop": [],
        "low_rounds": TOKENS + 1,
        "fallback": [5],
    } | ({"sampling": sampling} if sampling else {})


def assert_predicted(rig, contract, rounds, tokens):
    """Every verdict is the peer's own prediction, but for at most one that hangs on a near-tie."""

    def target(text):
        return reference_logits(rig.card.folder, text).tolist()

    near_ties = 0
    for proposal, rows, verdict in rounds:
        output = tokens[: proposal["base"]]
        expected, margin = maths.predict(target, contract, PROMPT, output, proposal, rows)
        if (found := {key: verdict[key] for key in expected}) != expected:
            assert margin < NEAR_TIE, (found, expected)
            near_ties += 1
    assert near_ties <= 1
    assert len(tokens) == TOKENS
    assert [token for *_, verdict in rounds for token in verdict["emitted"]] == tokens
    # Both ends of the rule were reached: a correction, and a token after full acceptance.
    assert {v["accepted"] == len(p["tokens"]) for p, _, v in rounds} == {True, False}
    if contract["rule"] == 1:
        assert_greedy(rig.card.folder, PROMPT, tokens)


def assert_no_extensions(*peers):
    keys = {key for http in peers for message in http.received for key in message}
    assert keys and not [key for key in keys if key.startswith("x_")]


@each_profile
async def test_as_router_and_drafter_of_our_verifier(rig, sampling):
    verifier = await rig.verifier(engine(rig.card.folder))
    contract = contract_for(rig, sampling)
    async with peer(rig, "router") as routing, peer(rig, "drafter") as drafting:
        drafter = peer_drafter(rig, drafting)
        generate = Router(routing, rig.cache.uri).generate(
            verifier.uri, drafting.uri, contract, PROMPT
        )
        tokens, _ = await asyncio.gather(generate, drafter.serve_one_session())
    assert_predicted(rig, contract, drafter.rounds, tokens)
    assert_no_extensions(routing, drafting)


@each_profile
async def test_as_drafter_under_our_router(rig, sampling):
    async with peer(rig, "drafter") as drafting:
        router = await rig.router(peers=[Peer(drafting.uri, trusted=True)])
        await rig.verifier(engine(rig.card.folder))
        drafter = peer_drafter(rig, drafting)
        await drafter.report(router.uri)
        # The ladder only switches, so that every token comes from a round of the peer's.
        wishes = Speculation(rule=2 if sampling else 1, ladder=(2,) * TOKENS)
        profile = sampling or {"temperature_milli": 0}
        generate = rig.tokens(PROMPT, max_tokens=TOKENS, sampling=profile, speculation=wishes)
        tokens, _ = await asyncio.gather(generate, drafter.serve_one_session())
    contract = drafter.assignment["contract"]
    assert contract.get("sampling") == sampling
    assert_predicted(rig, contract, drafter.rounds, tokens)
    assert_no_extensions(drafting)


@each_profile
async def test_as_router_over_our_drafter(rig, sampling):
    rounds = []
    async with peer(rig, "router") as routing:

        async def overhear(request, handle):
            if request.path != "proposals":
                return await handle(request)
            proposal, rows = cbor2.loads(request.body), None
            if sampling:
                data = (await routing.raw("GET", proposal["q_rows"])).content
                rows = maths.unpack_rows(data, len(proposal["tokens"]))
            response = await handle(request)
            rounds.append((proposal, rows, cbor2.loads(response.body)))
            return response

        verifier = await rig.verifier(engine(rig.card.folder), intercept=overhear)
        drafter = await rig.drafter(BlurredEngine(rig.card.folder), suffix=False)
        contract = contract_for(rig, sampling) | {"m_max": 2}
        router = Router(routing, rig.cache.uri)
        tokens = await router.generate(verifier.uri, drafter.uri, contract, PROMPT)
    assert_predicted(rig, contract, rounds, tokens)
    assert_no_extensions(routing)


def test_the_peer_reproduces_appendix_a():
    contract = {
        "target": bytes.fromhex("254e528c669a2084c9727298cacb83e8854e0a6ff80e2bf18096b9dce0f7ebda"),
        "tokenizer": bytes.fromhex(
            "9f42a7a29dca3063ad26d7be7fe6a930fa38afb1a703e4f7ff538db4e133b19c"
        ),
        "rule": 1,
        "m_max": 8,
        "max_new": 256,
        "stop": [2],
        "low_rounds": 3,
        "fallback": [1, 2, 3, 5],
    }
    digest = maths.chain(contract, [1, 2, 3, 4], [17, 42])
    assert digest.hex() == "469bbe77ceb5b1540a4d61d826a3117e357e097c5ac20271306633559fccdf1f"


def test_the_peer_imports_nothing_of_ours():
    imported = set()
    for path in Path(__file__).parent.glob("peer_*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {getattr(node, "module", None) or alias.name for alias in node.names}
    assert "httpx" in imported
    assert {name for name in imported if name.startswith(("sdcp", "tests"))} == {"tests.interop"}
