"""Strikes a loaded cluster with planned faults, and judges what its clients saw."""

import math
import statistics
import time
from collections import Counter
from functools import partial
from typing import NamedTuple

from tests.faults.clients import CALLERS, Load, fixed_requests
from tests.faults.cluster import Cluster
from tests.faults.plan import HOSTS_OF, KINDS, Fault, bursts


class Strike(NamedTuple):
    fault: Fault
    began: float
    landed: float  # it took effect between these two
    whole_at: float = math.inf  # when every process was next seen to serve


def campaign(folder, count, seed, longest_s=12, requests=12, say=print):
    """Goes on until `count` faults have hit while a stream was between two of its tokens."""
    strikes, recoveries_s = [], []
    with Cluster(folder) as cluster:
        with Load(cluster, fixed_requests(requests, 40), CALLERS, seed) as load:
            for burst in bursts(seed, longest_s):
                cluster.wait_until_whole([(fault.role, fault.host) for fault in burst])
                load.wait_for_streams()
                say(f"{time.strftime('%T')} {'; '.join(map(str, burst))}")
                times = _inflict(cluster, burst)
                healed = time.monotonic()
                load.wait_for_progress()
                recoveries_s.append(time.monotonic() - healed)
                strikes += [Strike(fault, *times[fault]) for fault in burst]
                if not cluster.absent():
                    now = time.monotonic()
                    strikes = [s._replace(whole_at=min(s.whole_at, now)) for s in strikes]
                load.check(partial(is_excused, strikes))
                if len(hits(load.histories, strikes)) >= count:
                    break
            cluster.wait_until_whole()
        load.check(partial(is_excused, strikes))
        cluster.wait_until_idle()
        cluster.check_logs()
    counted = hits(load.histories, strikes)
    _report(say, cluster, load.histories, counted, len(strikes), recoveries_s)
    return counted


def hits(histories, strikes):
    return [s.fault for s in strikes if any(h.spans(s.began, s.landed) for h in histories)]


def _inflict(cluster, burst):
    """Returns when each fault began, and when it had taken effect."""
    steps = [(fault.after_s, _begin, fault) for fault in burst]
    steps += [(fault.after_s + fault.lasts_s, _end, fault) for fault in burst]
    start, times = time.monotonic(), {}
    for at_s, step, fault in sorted(steps, key=lambda step: step[0]):
        time.sleep(max(0, start + at_s - time.monotonic()))
        cluster.check_running()
        began = time.monotonic()
        step(cluster, fault)
        times.setdefault(fault, (began, time.monotonic()))
    return times


def _begin(cluster, fault):
    process = cluster.processes[fault.role, fault.host]
    ends = (fault.others, [fault.host]) if fault.way == "in" else ([fault.host], fault.others)
    match fault.kind:
        case "kill":
            process.kill()
        case "pause":
            process.freeze()
        case "partition":
            cluster.network.partition(*ends, one_way=fault.way != "both")
        case "delay":
            cluster.network.delay(*ends, ms=fault.delay_ms, one_way=fault.way != "both")


def _end(cluster, fault):
    process = cluster.processes[fault.role, fault.host]
    match fault.kind:
        case "kill":
            process.start()
        case "pause":
            process.thaw()
        case _:
            cluster.network.heal([fault.host], fault.others)


def is_excused(strikes, history):
    """A fault may keep a stock client's stream from starting. Only its router's death ends it."""
    if history.resumes:
        return False
    strikes = [s for s in strikes if s.began < history.ended]
    if history.session is None:
        return any(history.began < s.whole_at for s in strikes)
    death = ("kill", "router", history.router)
    return any(s.fault[:3] == death and history.began < s.landed for s in strikes)


def _report(say, cluster, histories, counted, struck, recoveries_s):
    tally = Counter(fault[:2] for fault in counted)
    say(f"{len(counted)} of {struck} faults hit while streams were running")
    for kind in KINDS:
        say(f"  {kind}: {', '.join(f'{role} {tally[kind, role]}' for role in HOSTS_OF)}")
    for resumes, name in ((True, "sdcp.Client"), (False, "openai")):
        own = [history for history in histories if history.resumes == resumes]
        failed = [history for history in own if history.error]
        unstarted = sum(history.session is None for history in failed)
        say(
            f"{name}: {sum(len(h.tokens) for h in own)} tokens, "
            f"{len(own) - len(failed)} whole streams, "
            f"{len(failed) - unstarted} cut by their router's death, {unstarted} not started"
        )
    say(f"failovers: {cluster.logged('router', 'failover: ')}")
    say(
        f"from the end of a burst until every stream had moved: median "
        f"{statistics.median(recoveries_s):.1f} s, longest {max(recoveries_s):.1f} s"
    )
    say("no token was lost, repeated or changed")
