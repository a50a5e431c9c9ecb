"""From a request to the contract of its session. No I/O."""

from collections.abc import Callable, Sequence

from sdcp._native import wire
from sdcp.protocol.codes import DEFAULT_M_MAX, M_LIMIT, Action, Feature, Rule
from sdcp.protocol.contract import OPTION_NAMES, check_options, check_tokens
from sdcp.protocol.messages import Contract, Sampling
from sdcp.protocol.problems import Kind, Problem
from sdcp.router.placement import honoured
from sdcp.router.registry import Instance
from sdcp.router.request import BadRequest, Request

_LONGEST_PREDICTION = 1 << 20  # tokens; it travels in every assignment
_LOW_ROUNDS = 6
_LOW_ROUNDS_WITHOUT_MODEL = 64  # such a drafter misses most rounds, at no cost
_SELF_DECODE_TOKENS = 96
# With a prediction, low rounds are most likely an edit, after which the output agrees again.
_LOW_ROUNDS_WITH_PREDICTION = 64
_LOW_ROUNDS_WITH_PREDICTION_AND_HEAD = 16  # the head is idle meanwhile
_SELF_DECODE_TOKENS_WITH_PREDICTION = 32
# Assignments back off, so an epoch uses fewer entries than this, in up to 2^24 tokens.
EPOCH_ENTRIES = 128
_LOW_PERCENT_WITH_REDUCE = 30  # a shorter proposal cannot cure a round with nothing accepted
_LADDER_STEPS = (Action.REDUCE, Action.SWITCH, Action.SELF_DECODE, Action.FAIL)


def build(
    request: Request,
    verifier: Instance,
    drafters: Sequence[Instance],
    entropy: Callable[[int], bytes],
    successors: Sequence[Instance] = (),
) -> Contract:
    """The contract for a request that has passed both checks below. Raises BadRequest."""
    wishes = request.speculation
    heads = {name: verifier.head_named(name) for name in wishes.drafters or ()}
    if wishes.drafters is not None:
        remote = [name for name, head in heads.items() if head is None]
        drafters = [found for name in remote for found in _named(name, drafters, verifier)]
    rule = _rule(request, verifier, successors, drafters)
    weights = request.target.weights or verifier.model_for(request.target)
    assert weights is not None
    predicted = bool(request.prediction) and any(d.has(Feature.PREDICTION) for d in drafters)
    m_max = M_LIMIT if predicted else DEFAULT_M_MAX
    contract: Contract = {
        "target": weights,
        "tokenizer": request.target.tokenizer,
        "rule": rule,
        "m_max": m_max if wishes.m_max is None else wishes.m_max,
        "max_new": _max_new(request, verifier),
        "stop": sorted(set(request.stop_tokens)),
        "low_rounds": _LOW_ROUNDS,
        "fallback": [],
        "self_load": 100,
        "scope": request.kv_scope,
    }
    if not 1 <= contract["m_max"] <= M_LIMIT:
        raise BadRequest(f"m_max must be from 1 to {M_LIMIT}, not {contract['m_max']}")
    if wishes.drafters:
        contract["drafters"] = sorted(filter(None, {*heads.values(), *(d.model for d in drafters)}))
    if rule != Rule.GREEDY:
        contract["sampling"] = request.sampling.copy()
    if rule == Rule.COUPLED:
        contract["sampling"].setdefault("seed", int.from_bytes(entropy(8)))
    _add_ladder(contract, wishes.ladder, [verifier, *successors], drafters, predicted)
    return contract


def portable_room(request: Request, verifiers: Sequence[Instance]) -> int | None:
    """A limit for a request without one, such that any of these verifiers could take it over.

    A context that memory cuts short differs a little at each start, so it counts with a margin.
    """
    whole = request.target.context
    contexts = [verifier.context(request.target) for verifier in verifiers]
    rooms = [(c if c >= whole else c * 9 // 10) - len(request.prompt) for c in contexts]
    return min((room for room in rooms if room > 0), default=None)


def check_update(contract: Contract, sampling: Sampling) -> None:
    policy = {"session": bytes(16), "from_round": 1, "sampling": sampling}
    try:  # a verifier's refusal would be taken for its failure
        wire.decode("policy", wire.encode(policy))
    except (wire.DecodeError, ValueError, TypeError, OverflowError) as error:
        raise BadRequest(f"the sampling profile is not valid: {error}") from None
    if contract["rule"] == Rule.GREEDY and sampling.get("temperature_milli", 1000) > 0:
        raise BadRequest(
            "this request runs under the greedy rule, which is fixed for the session, so its "
            "temperature cannot be raised; start it with rule 2 or 192 to allow that"
        )
    seed = contract.get("sampling", {}).get("seed")
    if contract["rule"] == Rule.COUPLED and sampling.get("seed", seed) != seed:
        raise BadRequest("the seed of a rule 192 session cannot be changed")


def check_prompt(request: Request) -> None:
    """Refuses a prompt that could not even be hashed."""
    if not request.prompt:
        raise BadRequest("the prompt is empty")
    for token in (min(request.prompt), max(request.prompt)):
        if token < 0:
            raise BadRequest(f"the prompt holds the negative token {token}")
        if token >= 2**32:
            last = request.target.vocab - 1
            raise BadRequest(f"the prompt holds token {token}, but ids end at {last}")


def check_fit(request: Request, verifier: Instance) -> None:
    if missing := request.options.keys() - honoured(verifier, request.options).keys():
        names = ", ".join(sorted({OPTION_NAMES.get(key, key) for key in missing}))
        raise BadRequest(
            f"a protocol extension that the verifier does not offer is needed: {names}"
        )
    if len(request.prediction) > _LONGEST_PREDICTION:
        raise BadRequest(
            f"the prediction has {len(request.prediction)} tokens, "
            f"but the limit is {_LONGEST_PREDICTION}"
        )
    vocab = verifier.status.get("x_vocab", request.target.vocab)
    try:
        for what, tokens in (
            ("the prompt", request.prompt),
            ("the prediction", request.prediction),
            ("the stop list", request.stop_tokens),
            ("the logit bias", request.options.get("bias_tokens", [])),
        ):
            if min(tokens, default=0) < 0:
                raise BadRequest(f"{what} holds the negative token {min(tokens)}")
            check_tokens(tokens, vocab, what, Kind.BAD_CONTRACT)
        check_options(request.options, vocab)
    except Problem as problem:
        raise BadRequest(problem.detail) from None


def _max_new(request: Request, verifier: Instance) -> int:
    context = verifier.context(request.target)
    room = context - len(request.prompt)
    if context < request.least_context:
        raise BadRequest(
            f"the prompt is too long: it has {len(request.prompt)} tokens, and the context of "
            f"{request.target.name} holds {context}, the answer included"
        )
    if request.max_tokens is None:
        return room
    if request.max_tokens < 0:
        raise BadRequest(f"max_tokens must not be negative, but is {request.max_tokens}")
    return min(request.max_tokens, room)


def _named(name: str, drafters: Sequence[Instance], verifier: Instance) -> list[Instance]:
    found = [d for d in drafters if d.model is not None and name in (d.name, d.model.hex())]
    if not found:
        head = [verifier.status["x_head"]["name"]] if "x_head" in verifier.status else []
        names = ", ".join(sorted({*head, *(d.name for d in drafters if d.name)})) or "none"
        raise BadRequest(f"no drafter runs {name!r}; those running are: {names}")
    return found


def _rule(
    request: Request,
    verifier: Instance,
    successors: Sequence[Instance],
    drafters: Sequence[Instance],
) -> int:
    sampled = request.sampling.get("temperature_milli", 1000) > 0
    wanted = request.speculation.rule
    if wanted is not None:
        if wanted not in verifier.rules:
            offered = ", ".join(str(int(rule)) for rule in verifier.rules)
            raise BadRequest(f"rule {wanted} is not available; the verifier offers {offered}")
        if wanted == Rule.GREEDY and sampled:
            raise BadRequest("rule 1 is greedy, so it needs a temperature of 0")
        return wanted
    if not sampled:
        return Rule.GREEDY
    gains_by_coupling = "seed" in request.sampling or any(
        Rule.COUPLED in drafter.rules
        and (not drafter.peer.trusted or drafter.has(Feature.NO_MODEL))
        for drafter in drafters
    )
    if verifier.has(Feature.PICKS):  # rule 2 would bring each row to the host
        gains_by_coupling |= all(Rule.COUPLED in peer.rules for peer in (*successors, *drafters))
    if gains_by_coupling and Rule.COUPLED in verifier.rules:
        return Rule.COUPLED
    return Rule.SPECULATIVE


def _add_ladder(
    contract: Contract,
    wanted: Sequence[Action] | None,
    verifiers: Sequence[Instance],
    drafters: Sequence[Instance],
    predicted: bool,
) -> None:
    contract["self_max"] = _SELF_DECODE_TOKENS
    if wanted is not None:
        if not wanted or any(step not in _LADDER_STEPS for step in wanted):
            raise BadRequest("a ladder lists one or more of reduce, switch, self_decode and fail")
        contract["fallback"] = list(wanted)
        if Action.REDUCE in wanted:
            contract["low_ratio"] = _LOW_PERCENT_WITH_REDUCE
        return
    if predicted and "x_head" in verifiers[0].status:
        contract["low_rounds"] = _LOW_ROUNDS_WITH_PREDICTION_AND_HEAD
    elif predicted:
        contract["low_rounds"] = _LOW_ROUNDS_WITH_PREDICTION
        contract["self_max"] = _SELF_DECODE_TOKENS_WITH_PREDICTION
    elif drafters and all(drafter.has(Feature.NO_MODEL) for drafter in drafters):
        contract["low_rounds"] = _LOW_ROUNDS_WITHOUT_MODEL
    # An entry is used up by no fewer than low_rounds tokens, so this ladder cannot run out.
    entries = contract["max_new"] // contract["low_rounds"] + 1
    if all(verifier.dialect.decodes_on_request for verifier in verifiers):
        entries = min(entries, 2 * EPOCH_ENTRIES)  # it travels in every opening and assignment
    switches: list[int] = [Action.SWITCH] * max(0, len({drafter.model for drafter in drafters}) - 1)
    contract["fallback"] = [*switches, *[Action.SELF_DECODE] * entries]
