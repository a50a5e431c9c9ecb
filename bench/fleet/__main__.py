"""What limits a cluster of many verifiers. No such cluster is run: this adds up its parts.

    .ci/servers && python -m bench.fleet [--verifiers 1000]

The simulator gives a loaded verifier's traffic in a small cluster, and the router's work with every
instance of the large one reporting. Real processes give the CPU time of tokens and reports.
"""

import argparse

import uvloop

from bench.fleet import measured, simulated
from bench.fleet.simulated import ANSWER_TOKENS, DRAFT_COST, STREAMS, TARGET_COST
from bench.measure import duration, hardware, print_table
from bench.plan import agreement
from bench.workload import run_main
from sdcp.cache.options import CacheOptions
from sdcp.protocol.capacity import Costs, Curve, Forecast, forecast
from sdcp.protocol.codes import DEFAULT_M_MAX
from sdcp.router.options import RouterOptions
from sdcp.router.registry import MAX_INSTANCES
from sdcp.transport.h2.limits import Limits

_LOADED_VERIFIERS = 8


def _plan() -> Forecast:
    target, draft = (
        Curve({rows: cost.pass_s + rows * cost.token_s for rows in (1, 1024)})
        for cost in (TARGET_COST, DRAFT_COST)
    )
    # On the virtual clock a round's only overhead is the append's trip to the log and back.
    trip_s = 2 * simulated.HOP_S
    costs = Costs(target, draft, agreement(simulated.NOISE), trip_s, trip_s)
    return forecast(costs, STREAMS, DEFAULT_M_MAX)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verifiers", type=int, default=1000)
    count = parser.parse_args().verifiers
    if not 1 <= count <= MAX_INSTANCES // 2:
        parser.error(f"--verifiers must be from 1 to {MAX_INSTANCES // 2}")
    print(hardware(), flush=True)
    plan = _plan()
    each = simulated.traffic(_LOADED_VERIFIERS, _LOADED_VERIFIERS * plan.drafters)
    small, large = simulated.scans(1, plan.drafters), simulated.scans(count, count * plan.drafters)
    token_s, report_s = measured.router_token_s(), uvloop.run(measured.report_s())
    etcd_per_s = uvloop.run(measured.etcd_records_per_s())
    print_table(
        ["part", "how", "figure"],
        [
            ["a verifier's tokens/s", "planned", f"{plan.tokens_per_s:.0f}, M = {plan.m}"],
            ["", "simulated", f"{each.tokens:.0f}"],
            ["its drafters", "planned", f"{plan.drafters}, busy {plan.drafter_busy:.0%}"],
            ["", "simulated", f"busy {each.drafter_busy / plan.drafters:.0%}"],
            ["its records a second", "simulated", f"{each.records:.0f}"],
            ["its pushes to a router a second", "simulated", f"{each.pushes:.0f}"],
            ["its calls from drafters a second", "simulated", f"{each.proposal_calls:.0f}"],
            ["routing a request, 1 verifier", "simulated", duration(small.request_s)],
            [f"routing a request, {count:,}", "simulated", duration(large.request_s)],
            ["a router's CPU for a token", "measured", duration(token_s)],
            ["a router's CPU for a report", "measured", duration(report_s)],
            ["etcd's records a second", "measured", f"{etcd_per_s:,.0f}"],
        ],
    )

    requests = count * each.tokens / ANSWER_TOKENS
    streaming = count * each.tokens * token_s
    # A verifier's sessions then belong to different routers, so each record is pushed on its own.
    pushing = count * (each.records - each.pushes) * report_s
    routing = requests * max(0, large.request_s - small.request_s)
    upkeep = large.quiet_calls_per_s * report_s
    retention_s = CacheOptions.retention_s
    print(f"\nExtrapolated to {count:,} verifiers with {STREAMS} streams each:")
    print_table(
        ["what", "needed", "one has, by default"],
        [
            ["records a second", f"{count * each.records:,.0f}", f"etcd here: {etcd_per_s:,.0f}"],
            ["records retained", f"{count * each.record_bytes * retention_s / 1e9:,.1f} GB", ""],
            ["logs retained", f"{requests * retention_s:,.0f}", "only resumable ones must be"],
            ["router cores for streams", f"{streaming:.1f}", "router: 1"],
            ["and for unbatched pushes, each as a report", f"{pushing:.1f}", ""],
            ["and for choosing among so many", f"{routing:.1f}", ""],
            ["of every router's core, for reports", f"{upkeep:.0%}", ""],
            ["sessions", f"{count * STREAMS:,}", f"router: {RouterOptions.max_sessions:,}"],
            [
                "connections to every router",
                f"{count * (1 + plan.drafters):,}, and as many from it",
                f"router: {Limits.connections:,}",
            ],
            ["drafters", f"{count * plan.drafters:,}", ""],
        ],
    )


if __name__ == "__main__":
    run_main(main)
