"""Restarts every process in turn and then kills a router. No request may fail."""

import signal
import time
from contextlib import contextmanager

from tests.faults.clients import CALLERS, Load, fixed_requests
from tests.faults.cluster import FRONTS, Broken, Cluster


class Balanced(Load):
    """As behind a load balancer, a stock client sends nothing new to a router that is withdrawn."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._withdrawn = None

    def turn(self, caller, rng):
        if caller.resumes or caller.router != self._withdrawn:
            super().turn(caller, rng)
        else:
            self.rest(0.1)

    @contextmanager
    def withdrawn(self, router):
        self._withdrawn = router
        self.rest(0.2)  # for a request that was being made
        yield
        self._withdrawn = None

    def stock_streams(self, router):
        return [h for h in self.running() if h.router == router and not h.resumes]


def rolling_restart(folder, seed, requests=8, say=print):
    with Cluster(folder) as cluster:
        with Balanced(cluster, fixed_requests(requests, 40), CALLERS, seed) as load:
            moments = [_restart(cluster, load, *name, say) for name in cluster.processes]
            killed_at = _kill_router(cluster, load, FRONTS[0])
        load.check()
        cluster.wait_until_idle()
        cluster.check_logs()
    histories = load.histories
    resumed = [h for h in histories if h.router == FRONTS[0] and h.spans(killed_at)]
    if not resumed or not all(any(h.spans(moment) for h in histories) for moment in moments):
        raise Broken("a process was stopped while no stream was running")
    say(
        f"{len(moments)} restarts and one killed router, of whose streams {len(resumed)} resumed: "
        f"{len(histories)} requests and {sum(len(h.tokens) for h in histories)} tokens, "
        "none failed, all equal to the undisturbed run"
    )


def _restart(cluster, load, role, host, say):
    process, router = cluster.processes[role, host], host if role == "router" else None
    load.wait_for_streams(router, resumes=False)
    with load.withdrawn(router):
        cluster.wait(lambda: [h for h in load.stock_streams(router) if not h.session], "admission")
        load.wait_for_streams()
        moment = time.monotonic()
        status = process.terminate()
        stop_s = time.monotonic() - moment
        if status != (-signal.SIGTERM if role == "etcd" else 0):
            raise Broken(f"{role} on {host} stopped with {status}:\n{process.output()[-2000:]}")
        process.start()
        cluster.wait_until_whole()
    say(f"{role} on {host}: gone in {stop_s:.1f} s, back in {time.monotonic() - moment:.1f} s")
    load.check()
    return moment


def _kill_router(cluster, load, host):
    process = cluster.processes["router", host]
    with load.withdrawn(host):
        cluster.wait(lambda: load.stock_streams(host), "the stock client to leave")
        load.wait_for_streams(host)
        process.kill()
        moment = time.monotonic()
        load.wait_for_progress()
        process.start()
        cluster.wait_until_whole()
    return moment
