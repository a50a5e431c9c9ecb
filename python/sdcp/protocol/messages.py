"""The messages of section 5.2 as typed dictionaries; proto/sdcp.cddl has their ranges.

Members that start with `x_` are our extensions, described in docs/protocol.md.
"""

from collections.abc import Mapping
from typing import NotRequired, TypedDict, TypeVar, cast

Message = TypeVar("Message", bound=Mapping[str, object])


def without_extensions(message: Message) -> Message:
    return cast(Message, {key: value for key, value in message.items() if key[:2] != "x_"})


class Sampling(TypedDict, total=False):
    """The sampling profile (section 4.1). Names that end in `_milli` are in thousandths."""

    temperature_milli: int
    top_k: int
    top_p_milli: int
    seed: int


class Contract(TypedDict):
    """What a session fixes for its whole life: models, acceptance rule, limits and fallbacks."""

    target: bytes
    tokenizer: bytes
    drafters: NotRequired[list[bytes]]
    rule: int
    sampling: NotRequired[Sampling]
    m_max: int
    max_new: int
    stop: list[int]
    low_rounds: int
    low_ratio: NotRequired[int]
    fallback: list[int]
    self_load: NotRequired[int]
    self_max: NotRequired[int]
    scope: NotRequired[bytes]


class Thinking(TypedDict):
    """A limit on the tokens that a model may think."""

    budget: int
    opened: bool  # by the prompt
    open: str  # the text before thinking, and after it
    close: str
    start: list[int]  # tokens that would begin thinking, and may not come once the answer has
    end: list[int]  # the tokens that are forced once the budget is used


class Options(TypedDict, total=False):
    """Sampling parameters that the contract has no key for. They travel as `x_options`."""

    presence_milli: int  # signed
    frequency_milli: int  # signed
    bias_tokens: list[int]
    bias_milli: list[int]  # signed, one for each of bias_tokens
    logprobs: int  # how many alternatives to report beside each token
    grammar: str  # in llguidance's Lark syntax
    repetition_milli: int
    min_p_micro: int  # in millionths
    min_tokens: int
    bad_words: list[list[int]]
    allowed_tokens: list[int]
    thinking: Thinking
    prompt_logprobs: int  # how many alternatives to report beside each token of the prompt


class Policy(TypedDict):
    """Router to verifier: a new sampling profile, from a given round on (section 6.6)."""

    session: bytes
    from_round: int
    sampling: Sampling
    x_epoch: NotRequired[int]


class Resume(TypedDict):
    """Where a session stood, for the verifier that takes it over (section 6.9)."""

    round: int
    committed: int
    digest: bytes
    committed_tokens: str
    target_kv: NotRequired[str]


class SessionOpen(TypedDict):
    """Router to verifier: start a session, or resume it in a new epoch (section 6.1)."""

    session: bytes
    epoch: int
    contract: Contract
    prompt: list[int] | str
    prompt_kv: NotRequired[str]
    commit_log: str
    resume: NotRequired[Resume]
    x_router: NotRequired[str]
    x_features: NotRequired[list[str]]
    x_policies: NotRequired[list[Policy]]
    x_self_decode: NotRequired[bool]
    x_no_head: NotRequired[bool]
    x_options: NotRequired[Options]
    x_priority: NotRequired[int]


class SessionState(TypedDict):
    """Verifier to router or drafter: how far a session has got."""

    session: bytes
    epoch: int
    round: int
    committed: int
    digest: bytes
    state: NotRequired[int]
    x_vocab: NotRequired[int]
    x_m_cap: NotRequired[int]
    x_state: NotRequired[int]


class Assignment(TypedDict):
    """Router to drafter and verifier: which drafter serves a session, and from where."""

    session: bytes
    epoch: int
    contract: Contract
    verifier: str
    drafter: str
    prompt: list[int] | str
    round: int
    sampling: NotRequired[Sampling]
    committed: int
    digest: bytes
    committed_tokens: NotRequired[str]
    m_init: int
    x_seq: NotRequired[int]
    x_vocab: NotRequired[int]
    x_features: NotRequired[list[str]]
    x_options: NotRequired[Options]
    x_priority: NotRequired[int]
    x_prediction: NotRequired[list[int]]


class NamedModel(TypedDict):
    """An adapter or a prediction head that a verifier has."""

    name: str
    model: bytes
    accept_milli: NotRequired[int]


class Status(TypedDict):
    """A drafter's or verifier's heartbeat, with its load and what it can serve (section 6.1)."""

    instance: str
    role: int
    load: int
    queue: int
    accept_milli: NotRequired[int]
    cache_mbps: NotRequired[int]
    ttl_ms: int
    x_uri: NotRequired[str]
    x_name: NotRequired[str]
    x_model: NotRequired[bytes]
    x_precision: NotRequired[str]
    x_tokenizer: NotRequired[bytes]
    x_vocab: NotRequired[int]
    x_context: NotRequired[int]
    x_rules: NotRequired[list[int]]
    x_features: NotRequired[list[str]]
    x_boot: NotRequired[bytes]
    x_draft_limit: NotRequired[int]
    x_sessions: NotRequired[int]
    x_draining: NotRequired[bool]
    x_trouble: NotRequired[str]
    x_kv_milli: NotRequired[int]
    x_pass_us: NotRequired[int]
    x_token_us: NotRequired[int]
    x_engine: NotRequired[str]
    x_device: NotRequired[str]
    x_adapters: NotRequired[list[NamedModel]]
    x_head: NotRequired[NamedModel]


class Proposal(TypedDict):
    """Drafter to verifier: the draft tokens of one round (section 6.2)."""

    session: bytes
    epoch: int
    round: int
    drafter: str
    base: int
    base_digest: bytes
    tokens: list[int]
    q_rows: NotRequired[str]
    draft_kv: NotRequired[str]
    status: Status
    x_q_sha256: NotRequired[bytes]
    x_q_sparse: NotRequired[bytes]


class Verdict(TypedDict):
    """Verifier to drafter: what a round committed, and what to do next (section 6.3)."""

    session: bytes
    epoch: int
    round: int
    accepted: int
    emitted: list[int]
    committed: int
    digest: bytes
    action: int
    m_cap: int
    low: int
    load: int
    x_sampling: NotRequired[Sampling]


class Refusal(TypedDict):
    """Stands for a verdict in the reply to a batch of proposals."""

    status: int
    problem: bytes


# Verifier to router: committed tokens (section 6.7). Not a class, since `from` is a keyword.
Output = TypedDict(
    "Output",
    {
        "session": bytes,
        "epoch": int,
        "from": int,
        "tokens": list[int],
        "final": bool,
        "finish": NotRequired[int],
        "x_digest": NotRequired[bytes],
        "x_origins": NotRequired[bytes],
        "x_logprobs": NotRequired[list[bytes]],
        "x_reason": NotRequired[str],
        "x_cached": NotRequired[int],
        "x_kv": NotRequired[str],
    },
)

# Verifier to router: for the prompt's tokens after the first, their logprobs and ranks.
PromptScores = TypedDict("PromptScores", {"from": int, "logprobs": list[bytes], "ranks": list[int]})


class Event(TypedDict):
    """Verifier to router: a session needs another drafter, or has changed how it decodes."""

    session: bytes
    epoch: int
    kind: int
    committed: int
    digest: bytes
    x_round: NotRequired[int]
    x_seq: NotRequired[int]
    x_reason: NotRequired[str]


class Record(TypedDict):
    """One entry of a commit log. A fence has only `epoch`; a commit has the next four too."""

    epoch: int
    round: NotRequired[int]
    emitted: NotRequired[list[int]]
    committed: NotRequired[int]
    digest: NotRequired[bytes]
    x_action: NotRequired[int]
    x_ctl: NotRequired[list[int]]
    x_start: NotRequired[bytes]
    x_precision: NotRequired[str]
    x_owner: NotRequired[bytes]
    x_origins: NotRequired[bytes]
    x_logprobs: NotRequired[list[bytes]]
