"""The settings that verifier and drafter share."""

from dataclasses import dataclass
from typing import Annotated

from sdcp.limits import PositiveFloat, between


@dataclass(frozen=True)
class KvOptions:
    """How a role keeps KV for reuse, and exchanges it with the cache."""

    # Of ended sessions, kept for reuse. None keeps them in all the KV that is free.
    prefix_tokens: Annotated[int, between(0, 2**32)] | None = None
    publish_kv: bool = True
    kv_wait_s: PositiveFloat = 10.0  # for stored KV; what has not come by then is computed
