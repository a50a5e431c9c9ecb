"""The drafter's settings, and what it drafts with."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from sdcp.engine.base import Scorer
from sdcp.limits import PositiveFloat, PositiveInt, between
from sdcp.runner.options import KvOptions

if TYPE_CHECKING:
    from sdcp.drafter.proposers.remote.server import DraftServer

# Given the prompt and output so far, and a limit, guesses the next tokens.
Propose = Callable[[Sequence[int], int], Sequence[int]]


@dataclass(frozen=True)
class DrafterOptions(KvOptions):
    """A drafter's limits and choices: the `[drafter]` table of the configuration."""

    max_sessions: PositiveInt = 1024
    prefill_tokens: PositiveInt | None = None
    suffix: bool = True  # beside a model, copy from earlier text in rounds where that is better
    ahead: bool = False  # ignored, with a warning
    sparse_top: Annotated[int, between(0, 4096)] = 64  # tokens in a q row; 0 sends dense rows
    target_vocab: PositiveInt | None = None  # the target's logit width, if an assignment lacks it
    proposal_timeout_s: PositiveFloat = 30.0  # after this long a proposal is sent again


@dataclass(frozen=True)
class Source:
    """What a drafter drafts with. With no `scorer`, `propose` or `server`, it matches suffixes."""

    name: str
    model: bytes
    tokenizer: bytes | None  # None: it copies tokens, so any will do
    scorer: Scorer | None = None
    propose: Propose | None = None
    server: "DraftServer | None" = None

    @classmethod
    def without_model(
        cls, name: str, tokenizer: bytes | None = None, propose: Propose | None = None
    ) -> "Source":
        digest = hashlib.sha256(b"SDCP-NO-MODEL-1\0" + name.encode()).digest()
        return cls(name, digest, tokenizer, propose=propose)
