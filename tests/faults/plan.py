"""What a seed decides: which faults strike together, where, and for how long. No I/O."""

import math
import random
from typing import NamedTuple

from tests.faults.cluster import BACKS, CLIENTS, FRONTS, STORES

HOSTS_OF = {
    "router": FRONTS,
    "drafter": FRONTS,
    "verifier": BACKS,
    "cache": FRONTS + BACKS,
    "etcd": STORES,
}
KINDS = ("kill", "pause", "partition", "delay")
_SERVERS = FRONTS + BACKS + STORES
# A fault of the network cuts a role's host off from these, and perhaps from more.
_PARTNERS = {
    "router": (*BACKS, CLIENTS),
    "drafter": BACKS,
    "verifier": FRONTS,
    "cache": _SERVERS,
    "etcd": _SERVERS,
}
_SHORTEST_S = 0.3


class Fault(NamedTuple):
    kind: str
    role: str
    host: str
    after_s: float  # from the start of its burst
    lasts_s: float
    others: tuple = ()  # for a partition or delay, the hosts at the far end
    way: str = "both"  # or only `out` of the host, or only `in`
    delay_ms: int = 0

    def __str__(self):
        words = f"{self.kind} {self.role} on {self.host} for {self.lasts_s:.1f} s"
        if self.delay_ms:
            words += f" by {self.delay_ms} ms"
        return words + (f" ({self.way}: {' '.join(self.others)})" if self.others else "")


def bursts(seed, longest_s):
    """Endless lists of overlapping faults. Every kind meets every role once in each 20."""
    rng = random.Random(seed)
    while True:
        deck = [(kind, role) for kind in KINDS for role in HOSTS_OF]
        rng.shuffle(deck)
        while deck:
            burst = []
            for _ in range(min(rng.randint(1, 5), len(deck))):
                burst.append(_draw(rng, *deck.pop(), burst, longest_s))
            yield burst


def _draw(rng, kind, role, burst, longest_s):
    after_s = rng.uniform(0, 1) if burst else 0
    lasts_s = math.exp(rng.uniform(math.log(_SHORTEST_S), math.log(longest_s)))
    if kind in ("kill", "pause"):
        taken = [fault.host for fault in burst if fault.role == role and not fault.others]
        host = rng.choice([host for host in HOSTS_OF[role] if host not in taken])
        return Fault(kind, role, host, after_s, lasts_s)
    host = rng.choice(HOSTS_OF[role])
    partners = [other for other in _PARTNERS[role] if other != host]
    everyone = [other for other in (*_SERVERS, CLIENTS) if other != host]
    others = rng.choice((everyone, partners, rng.sample(partners, (len(partners) + 1) // 2)))
    way = rng.choice(("both", "both", "in", "out"))
    delay_ms = rng.choice((5, 20, 100, 400, 1500)) if kind == "delay" else 0
    return Fault(kind, role, host, after_s, lasts_s, tuple(others), way, delay_ms)
