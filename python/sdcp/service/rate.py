"""Rate limits (section 9)."""


class TokenBucket:
    """Allows `per_s` events a second, in bursts of `burst_s` seconds' worth. It starts full."""

    __slots__ = ("_at", "_left", "_most", "_per_s")

    def __init__(self, per_s: float, now: float, burst_s: float = 1.0) -> None:
        self._per_s = per_s
        self._left = self._most = max(per_s * burst_s, 1.0)
        self._at = now

    def spend(self, amount: float, now: float) -> float:
        """Takes `amount` even if that leaves a debt. Returns the seconds until one more is due."""
        left, self._at = self._left + (now - self._at) * self._per_s, now
        self._left = min(left, self._most) - amount
        return max(0.0, (1 - self._left) / self._per_s)

    def take(self, now: float) -> bool:
        left, self._at = self._left + (now - self._at) * self._per_s, now
        self._left = left if left < self._most else self._most
        if self._left < 1:
            return False
        self._left -= 1
        return True
