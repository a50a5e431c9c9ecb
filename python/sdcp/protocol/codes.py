"""Registered numbers (section 10.2) and the names of our extensions."""

from enum import IntEnum, StrEnum

MEDIA_TYPE = "application/sdcp+cbor"
M_LIMIT = 64
DEFAULT_M_MAX = 24
TENANT_BYTES = 8  # scopes that begin alike for this long have one share of an engine
UNDECIDED = 202  # in the reply to a batch: send this proposal again to wait for its verdict

# Values of an event's `x_reason` that a router may act on.
NOTICE = "notice"  # the ladder took this step; no drafter is asked for
SELF_DECODING_ENDED = "self-decoding ended"


class Action(IntEnum):
    """What follows a round, as a verdict or an event names it (section 6.5.2)."""

    CONTINUE = 0
    REDUCE = 1
    SWITCH = 2
    SELF_DECODE = 3
    FINISH = 4
    FAIL = 5


def known_action(value: int) -> Action:
    """Reads an action from the wire. An unknown value means fail (section 5.2)."""
    return Action(min(value, Action.FAIL))


class Rule(IntEnum):
    """How proposed tokens are accepted (section 6.4). Ours, 192, shares noise with the drafter."""

    GREEDY = 1
    SPECULATIVE = 2
    COUPLED = 192


class StatusRole(IntEnum):
    """The `role` in a status report."""

    DRAFTER = 1
    VERIFIER = 2


class Feature(StrEnum):
    """What a peer may list in `x_features`."""

    CONTROL = "control"  # the bookkeeping keys, and the GET and DELETE resources
    OPTIONS = "options"  # x_options
    GRAMMAR = "grammar"  # the member of x_options
    THINKING = "thinking"  # the member of x_options
    PROMPT_LOGPROBS = "prompt_logprobs"  # the member of x_options, and GET x-prompt-scores
    SPARSE_ROWS = "sparse-rows"  # x_q_sparse in place of q_rows
    BATCH = "batch"  # POST x-proposals
    PUSH = "push"  # POST x-outputs
    WATCH = "watch"  # GET x-watch
    METRICS = "metrics"  # GET x-metrics
    PRIORITY = "priority"  # x_priority
    PREDICTION = "prediction"  # x_prediction
    PICKS = "picks"  # a verifier whose engine applies rule 192 on its device
    NO_MODEL = "no-model"  # a drafter whose rounds cost next to nothing
