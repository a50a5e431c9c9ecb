"""Checks of contracts, digests, opening a session and naming its drafter (sections 4 to 6.1)."""

from sdcp.conformance import store
from sdcp.conformance.checks import Checks, Skipped, same
from sdcp.conformance.exchange import UNKNOWN_KEYS, Message
from sdcp.conformance.record import flipped
from sdcp.conformance.verifier.trial import VerifierTrial

checks = Checks[VerifierTrial]()


@checks("4.1 refuses a contract with an undefined key", changes=[{"not_in_the_draft": 1}])
@checks("4.1 refuses a reserved or unassigned rule", changes=[{"rule": 0}, {"rule": 191}])
@checks(
    "4.1 refuses a contract outside its CDDL",
    changes=[
        {"m_max": 65},
        {"low_rounds": 0},
        {"low_ratio": 101},
        {"self_load": 101},
        {"fallback": []},
        {"drafters": []},
        {"scope": bytes(15)},
        {"sampling": {"top_p_milli": 1001}},
    ],
)
@checks(
    "6.5.2 refuses a ladder with other actions",
    changes=[{"fallback": [1, 0]}, {"fallback": [4]}, {"fallback": [77]}],
)
async def bad_contracts(trial: VerifierTrial, changes: list[Message]) -> None:
    for change in changes:
        session = await trial.prepare()
        contract = session.contract | change
        reply = await session.send_open(f"a contract with {change}", contract=contract)
        reply.problem("sdcp-bad-contract")


@checks("6.1 refuses another target model")
async def other_target(trial: VerifierTrial) -> None:
    session = await trial.prepare(target=flipped(trial.stage.subject.target))
    (await session.send_open()).problem("sdcp-bad-contract")


@checks("4.1 refuses another tokenizer")
async def other_tokenizer(trial: VerifierTrial) -> None:
    session = await trial.prepare(tokenizer=flipped(trial.stage.subject.tokenizer))
    reply = await session.send_open()
    if reply.ok:
        raise Skipped("it does not compare the digest, and the draft does not make it")
    reply.problem("sdcp-bad-contract")


@checks("6.1 opens at round 0 with nothing committed", terms={})
@checks(
    "4.1 digests the contract as it was sent, with every optional member",
    terms={
        "drafters": [bytes(32), bytes(range(32))],
        "sampling": {"temperature_milli": 0, "top_k": 0, "top_p_milli": 1000, "seed": 2**40},
        "stop": [2, 1],
        "low_ratio": 0,
        "self_max": 300,
        "fallback": [1, 2, 3, 5],
    },
)
async def opens(trial: VerifierTrial, terms: Message) -> None:
    session = await trial.prepare(**terms)
    session.check_state(await session.send_open())


@checks("4.2 extends the chain by one hash for each token")
async def chain(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    for pattern in ("-", "+++", "+-"):
        await session.play(pattern)


@checks("5.2 takes the prompt by reference")
async def prompt_by_reference(trial: VerifierTrial) -> None:
    await trial.greedy()
    session = await trial.prepare()
    ref = await store.put_tokens(trial.stage.router, session.fresh_ref("prompt"), session.prompt)
    reply = await session.send_open(prompt=ref)
    if 400 <= reply.status < 500:
        raise Skipped(f"the draft gives the object no format, and a CBOR array fails: {reply}")
    session.check_state(reply)
    await session.assign(session.drafter, prompt=ref)
    await session.play("+-")


@checks("5.2 ignores unknown keys")
async def unknown_keys(trial: VerifierTrial) -> None:
    await trial.greedy()
    session = await trial.prepare()
    session.check_state(await session.send_open("a session-open with one", **UNKNOWN_KEYS))
    await session.assign(session.drafter, **UNKNOWN_KEYS)
    await session.play("+-", status=session.proposal([])["status"] | UNKNOWN_KEYS, **UNKNOWN_KEYS)
    sampling = {"temperature_milli": 0} | UNKNOWN_KEYS
    session.check_state(await session.send_policy(2, sampling, "a policy with one", **UNKNOWN_KEYS))


@checks("5.2 refuses a proposal outside its CDDL")
async def malformed_proposals(trial: VerifierTrial) -> None:
    session = await trial.start()
    log = await session.log.data()
    valid = session.proposal(session.prompt[:1])
    changes: list[Message] = [
        {"tokens": []},
        {"tokens": [-1]},
        {"base_digest": bytes(31)},
        {"status": {}},
    ]
    for change in changes:
        (await session.send(valid | change, f"a proposal with {list(change)} wrong")).refusal()
    await session.check_untouched(log)


@checks("6.1 serves only the drafter of the latest assignment")
async def latest_assignment(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    former = session.drafter
    await session.play("+")
    await session.assign(trial.stage.other_drafter)
    late = session.proposal(session.guess("+"), drafter=former.uri)
    (await session.send(late, "the former drafter", former)).problem("sdcp-not-assigned")
    await session.play("+")


@checks("6.1 does not rewind when session-open is repeated")
async def repeated_open(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    await session.play("+")
    await session.send_open()  # the draft does not say what the answer is
    same("the output", await session.read(len(session.tokens)), session.tokens)
    await session.assign(session.drafter)
    await session.play("+")


@checks("9 lets only a router name the drafter")
async def only_router_assigns(trial: VerifierTrial) -> None:
    session = await trial.start()
    usurper = trial.stage.other_drafter
    (await session.send_assignment(usurper, usurper)).refusal()
    await session.propose(session.prompt[:1])


@checks("9 keeps output from a drafter that is not assigned")
async def private_output(trial: VerifierTrial) -> None:
    session = await trial.start()
    await session.propose(session.prompt[:1])
    url, asked = f"{session.url}/output?from=0", "its read of output"
    (await trial.stage.other_drafter.send("verifier", "GET", url, asked=asked)).refusal()
