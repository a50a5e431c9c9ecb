"""The verifier's Prometheus metrics, those of section 8 among them."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from sdcp.protocol.codes import M_LIMIT, Action
from sdcp.verifier.effects import Decision

_LENGTH_BOUNDS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, M_LIMIT)


class VerifierMetrics(Collector):
    """Counts rounds in plain integers, which cost far less than the library's locked counters."""

    def __init__(self) -> None:
        self.rounds_by_length = [0] * (M_LIMIT + 1)
        self.rounds_by_accepted = [0] * (M_LIMIT + 1)
        self.drafted = 0
        self.committed = 0
        self.self_decoded = 0
        self.head_drafted = self.head_accepted = 0
        self.stale_base = 0
        self.escalations: Counter[Action] = Counter()

    def count_stale_base(self) -> None:
        self.stale_base += 1

    def count_round(self, decision: Decision) -> None:
        proposed, action = len(decision.round.tokens), decision.action
        accepted, emitted = decision.outcome.accepted, len(decision.outcome.emitted)
        self.committed += emitted
        if not proposed:
            self.self_decoded += emitted
            return
        self.rounds_by_length[proposed] += 1
        self.rounds_by_accepted[accepted] += 1
        # Tokens drafted beyond the end of the output were neither accepted nor rejected.
        drafted = proposed if emitted > accepted else accepted
        self.drafted += drafted
        if decision.round.drafter is None:
            self.head_drafted += drafted
            self.head_accepted += accepted
        if action and action != Action.FINISH:
            self.escalations[action] += 1

    def collect(self) -> Iterator[Metric]:
        rounds = sum(self.rounds_by_length)
        accepted = sum(a * count for a, count in enumerate(self.rounds_by_accepted))
        for name, text, value in (
            ("spec_decode_num_drafts", "Proposals verified.", rounds),
            ("spec_decode_num_draft_tokens", "Tokens proposed.", self.drafted),
            ("spec_decode_num_accepted_tokens", "Proposed tokens accepted.", accepted),
            ("head_draft_tokens", "Of those proposed, a prediction head's.", self.head_drafted),
            ("head_accepted_tokens", "Of those accepted, a prediction head's.", self.head_accepted),
            ("committed_tokens", "Output tokens committed.", self.committed),
            ("self_decoded_tokens", "Tokens decoded with no proposal.", self.self_decoded),
            ("stale_base_rejections", "Proposals refused for their base.", self.stale_base),
        ):
            yield CounterMetricFamily(f"sdcp_{name}", text, value)

        by_position = CounterMetricFamily(
            "sdcp_spec_decode_num_accepted_tokens_per_pos",
            "Accepted tokens by their position in the proposal, from 0.",
            labels=["position"],
        )
        longest = max((m for m, count in enumerate(self.rounds_by_length) if count), default=1)
        for position in range(longest):
            by_position.add_metric([str(position)], sum(self.rounds_by_accepted[position + 1 :]))
        yield by_position

        escalations = CounterMetricFamily(
            "sdcp_escalations", "Ladder entries applied.", labels=["action"]
        )
        for action in (Action.REDUCE, Action.SWITCH, Action.SELF_DECODE, Action.FAIL):
            escalations.add_metric([action.name.lower()], self.escalations[action])
        yield escalations

        buckets = [(str(m), float(sum(self.rounds_by_length[: m + 1]))) for m in _LENGTH_BOUNDS]
        yield HistogramMetricFamily(
            "sdcp_speculation_length",
            "M, the tokens in a proposal.",
            buckets=[*buckets, ("+Inf", rounds)],
            sum_value=sum(m * count for m, count in enumerate(self.rounds_by_length)),
        )
        mean = accepted / (rounds or 1)
        yield GaugeMetricFamily("sdcp_mean_accepted_length", "Accepted tokens a proposal.", mean)
