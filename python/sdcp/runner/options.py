"""The settings that verifier and drafter share."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KvOptions:
    """How a role keeps KV for reuse, and exchanges it with the cache."""

    prefix_tokens: int = 4096  # KV of ended sessions that the engine keeps for reuse
    publish_kv: bool = True
    kv_wait_s: float = 10.0  # for stored KV; what has not come by then is computed
