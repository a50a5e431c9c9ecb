"""Rate limits (section 9)."""


class TokenBucket:
    """Allows `per_s` events a second, in bursts of up to one second's worth. It starts full."""

    __slots__ = ("_at", "_left", "_most", "_per_s")

    def __init__(self, per_s: float, now: float) -> None:
        self._per_s = per_s
        self._left = self._most = max(per_s, 1.0)
        self._at = now

    def take(self, now: float) -> bool:
        left, self._at = self._left + (now - self._at) * self._per_s, now
        self._left = left if left < self._most else self._most
        if self._left < 1:
            return False
        self._left -= 1
        return True
