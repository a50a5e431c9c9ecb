"""Changes to a session's sampling parameters while it runs (section 6.6)."""

from sdcp.protocol.messages import Sampling

Updates = list[tuple[int, Sampling]]  # profiles, by rising first round


class PolicySchedule:
    """Says which sampling profile holds in each round: the contract's, or a later update."""

    def __init__(self, initial: Sampling) -> None:
        self._initial = initial
        self.updates: Updates = []

    def add(self, from_round: int, sampling: Sampling, current_round: int) -> None:
        """Replaces the whole profile from that round on, later updates included."""
        kept = [update for update in self.updates if update[0] < from_round]
        in_force = sum(first <= current_round for first, _ in kept)
        self.updates = [*kept[max(0, in_force - 1) :], (from_round, sampling)]

    def update_at(self, round_number: int) -> Sampling | None:
        """The update in force, or None while the contract's profile is."""
        for from_round, sampling in reversed(self.updates):
            if from_round <= round_number:
                return sampling
        return None

    def at(self, round_number: int) -> Sampling:
        update = self.update_at(round_number) if self.updates else None
        return self._initial if update is None else update
