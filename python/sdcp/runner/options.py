"""The settings that verifier and drafter share."""

from dataclasses import dataclass
from typing import Annotated

from sdcp.limits import PositiveFloat, between


@dataclass(frozen=True)
class KvOptions:
    """How a role keeps KV for reuse, and exchanges it with the cache."""

    prefix_tokens: Annotated[int, between(0, 2**32)] = 4096  # of ended sessions, kept for reuse
    publish_kv: bool = True
    kv_wait_s: PositiveFloat = 10.0  # for stored KV; what has not come by then is computed
