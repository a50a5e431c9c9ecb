"""The cluster and the requests that a seed stands for."""

from dataclasses import replace
from typing import NamedTuple

from sdcp.protocol.codes import Rule
from sdcp.router.request import Request, Speculation
from tests.sim.model import CONTEXT, VOCAB, Cost, PickingScorer, Scorer
from tests.sim.world import TARGET, Shape

_DRAFTERS = (0.5, 1.0, 1.0, 20.0, "suffix")
_SLOW_PASS_S = 0.03


class Theme(NamedTuple):
    """Some races take several rare steps in a row, which an even mix of faults would never give."""

    faults: tuple = ()  # the methods of `Faults` to use; none for any
    spans_s: tuple = (0.02, 2.0)  # how long a fault lasts, at least and at most
    recovery_s: float = 120.0  # if that is less, sessions may fail, but they must still end
    updates: bool = False  # every request is resumable, and changes its profile again and again


THEMES = (
    *[Theme(spans_s=(0.01, 0.3))] * 5,
    *[Theme()] * 7,
    *[Theme(spans_s=(0.02, 6.0))] * 6,
    *[Theme(recovery_s=0.3)] * 3,
    *[Theme(("reconnect", "pause", "weather", "crash"), (0.01, 0.3), updates=True)] * 3,
    Theme(("partition", "partition", "pause", "crash"), (20.0, 80.0)),
)


class Wish(NamedTuple):
    request: Request
    updates: list  # a pause, and then a sampling profile
    leaves_after_s: float | None


def shape(random, theme):
    choice = random.choice
    verifiers = choice((1, 2, 2, 3))
    drafters = tuple(choice(_DRAFTERS) for _ in range(choice((0, 1, 1, 2, 2))))
    names = [*(f"v{n}" for n in range(verifiers)), *(f"d{n}" for n in range(len(drafters)))]
    share = 0 if theme.updates else choice((0, 0, 0, 0, 0.4, 1))
    plain = tuple(name for name in names if random.random() < share)
    drawn = Shape(
        routers=choice((1, 2, 2)),
        verifiers=verifiers,
        drafters=drafters,
        plain=(*plain, "r0", "r1") if random.random() < share else plain,
        delay_s=choice((0.0002, 0.002, 0.01)),
        target_cost=Cost(choice((0.002, 0.01, _SLOW_PASS_S)), 0.0003),
        scorer=choice((Scorer, PickingScorer)),
        kv_blocks=choice((16, 4096)),
        # Every request fits the last verifier, which is sound.
        contexts=() if plain else (choice((CONTEXT, CONTEXT, 64)),) * (verifiers - 1),
        misconfigured=("v0",) if verifiers > 1 and not plain and random.random() < 0.15 else (),
        ttl_ms=5000 if theme.spans_s[1] > 10 else choice((1000, 2000, 5000)),
        router_options={
            "always_speculate": choice((True, True, False)),
            "stall_s": choice((2, 8)),
            "recovery_s": theme.recovery_s,
        },
        verifier_options={
            "max_sessions": choice((2, 64, 64)),
            "prefill_tokens": choice((16, 192)),
            "prefix_tokens": choice((0, 64)),
            "multi_step_s": choice((0.01, 0.1)),
            "poll_s": choice((1, 15)),
            "grace_s": choice((0.2, 1)),
            "proposal_s": choice((1, 4)),
            "append_s": choice((0.5, 30)),
            "orphan_s": choice((0.5, 120)),
            "retention_s": choice((1, 60)),
        },
        drafter_options={
            "max_sessions": choice((1, 64, 64)),
            "suffix": choice((True, False)),
            "sparse_top": choice((0, 8)),
            "proposal_timeout_s": choice((0.5, 30)),
        },
    )
    # Without extensions a router cannot tell one verifier from another.
    return replace(drawn, contexts=(), misconfigured=()) if drawn.plain else drawn


def wish(random, theme, shape):
    choice = random.choice
    plain = [name for name in shape.plain if not name.startswith("d")]
    rule = choice((Rule.GREEDY, Rule.SPECULATIVE, *(() if plain else (Rule.COUPLED,) * 2)))
    rule = Rule.COUPLED if theme.updates else rule
    seed = random.getrandbits(32)

    def profile():
        if rule == Rule.GREEDY:
            return {"temperature_milli": 0}
        top_k = choice((1, 1, 3) if rule == Rule.SPECULATIVE else (0, 0, 1, 3))
        return {"temperature_milli": choice((700, 3000)), "top_k": top_k, "seed": seed}

    max_tokens, leaves_after_s = random.randint(16 if theme.updates else 1, 24), None
    if random.random() < 0.15:
        leaves_after_s = random.random() ** 4
        # It would run for minutes, so it shows as a leak if nothing stops it.
        slow = shape.target_cost.pass_s == _SLOW_PASS_S
        if slow and not plain and shape.kv_blocks > 1000 and theme.spans_s[1] < 10:
            max_tokens = 4000
    # Prompts begin alike, so that sessions share KV.
    prompt = [n * n % VOCAB for n in range(choice((0, 0, 30, 70)))]
    prompt += [random.randrange(VOCAB) for _ in range(random.randint(1, 6))]
    options = {} if plain else choice(({}, {}, {"logprobs": 1}))
    if not plain and seed % 4 == 0:
        options["prompt_logprobs"] = 1
    if seed % 12 == 0 and not theme.updates:
        max_tokens = 0
    resumable = theme.updates or ("r0" not in plain and random.random() < 0.75)
    request = Request(
        TARGET,
        prompt,
        max_tokens=max_tokens,
        stop_tokens=choice(((), (), (3,))),
        sampling=profile(),
        options=options,
        speculation=Speculation(rule=rule, m_max=choice((1, 3, 6))),
        note=b"note" if resumable else None,
    )
    count = 8 if theme.updates else 0 if rule == Rule.GREEDY else choice((0, 0, 1, 3))
    updates = [(random.random() ** 3 / 8, profile()) for _ in range(count)]
    return Wish(request, updates, leaves_after_s)
