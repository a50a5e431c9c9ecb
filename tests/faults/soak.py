"""A light, varied load with no faults, under which nothing may grow."""

import os
import statistics
import time
from contextlib import suppress

import psutil

from tests.faults.clients import Load, fixed_requests
from tests.faults.cluster import FRONTS, Broken, Cluster

# By how much a reading may rise.
ALLOWANCES = {"memory_kib": 3072, "descriptors": 3, "threads": 3, "mappings": 4, "shared_kib": 3072}
_WORDS = ("river", "stone", "lamp", "engine", "garden", "winter", "paper", "seven", "bridge", "owl")
_SAMPLES = 240
# Pools grow until they are full, which must be within the first quarter even on a slow machine.
_SETTINGS = {
    "engine.kv_tokens": 192,
    "draft_engine.kv_tokens": 192,
    "verifier.prefix_tokens": 128,
    "drafter.prefix_tokens": 128,
    "cache.memory_bytes": 4 << 20,
    "cache.retention_s": 90,
}


class Varied(Load):
    """Known requests and new prompts, under every rule. A quarter are cancelled."""

    def turn(self, caller, rng):
        self.rest(rng.uniform(0, 2))
        body = rng.choice(self.requests)
        if rng.random() < 0.5:
            prompt = " ".join(rng.choices(_WORDS, k=rng.randint(3, 40)))
            sampling = {"temperature": rng.choice((0, 1)), "ignore_eos": True}
            body = {"prompt": prompt, "max_tokens": rng.randint(4, 16), **sampling}
        cancel_after = rng.randint(0, 3) if rng.random() < 0.25 else None
        self.ask(caller, body, cancel_after=cancel_after, m_max=4)


def read_process(pid, shm):
    process = psutil.Process(pid)
    with open(f"/proc/{pid}/maps") as maps:
        mappings = maps.read().count(os.fspath(shm))
    memory = process.memory_info()
    return {
        "memory_kib": (memory.rss - memory.shared) // 1024,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "mappings": mappings,
    }


def _read(cluster):
    readings = {}
    for (role, host), process in cluster.processes.items():
        if role == "etcd":
            continue
        own = read_process(process.pid, cluster.shm)
        if role == "cache":
            own["shared_kib"] = _folder_bytes(cluster.shm / host) // 1024
        readings |= {(f"{role} on {host}", what): value for what, value in own.items()}
    return readings


def _folder_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_size
    return total


def levels(samples):
    """Each reading's median in the second quarter and in the last. In the first, caches fill."""
    quarter = len(samples) // 4
    parts = samples[quarter : 2 * quarter], samples[-quarter:]
    return {
        key: [statistics.median_low(sample[key] for sample in part) for part in parts]
        for key in samples[0]
    }


def growth(samples):
    return [
        f"{who}: {what} rose from {early} to {late}"
        for (who, what), (early, late) in levels(samples).items()
        if late - early > ALLOWANCES[what]
    ]


def soak(folder, minutes, seed, say=print):
    callers = [(host, bool(number)) for number, host in enumerate(FRONTS)]
    with Cluster(folder, _SETTINGS) as cluster:
        with Varied(cluster, fixed_requests(8, 16), callers, seed) as load:
            samples, start = [], time.monotonic()
            for number in range(1, _SAMPLES + 1):
                time.sleep(max(0, start + 60 * minutes * number / _SAMPLES - time.monotonic()))
                cluster.check_running()
                samples.append(_read(cluster))
        rows = [[" ".join(key) for key in samples[0]], *(sample.values() for sample in samples)]
        (folder / "soak.csv").write_text("".join(",".join(map(str, r)) + "\n" for r in rows))
        cluster.wait_until_idle()
        cluster.wait(lambda: _folder_bytes(cluster.shm), "shared memory to be freed")
        cluster.check_logs()
    histories, found = load.histories, levels(samples)
    say(
        f"{len(histories)} requests, {sum(h.cancelled for h in histories)} cancelled, "
        f"{sum(len(h.tokens) for h in histories)} tokens, in {minutes:g} minutes"
    )
    for who in dict.fromkeys(who for who, _ in found):
        changes = (f"{what} {a} to {b}" for (w, what), (a, b) in found.items() if w == who)
        say(f"{who}: {', '.join(changes)}")
    load.check()
    if grown := growth(samples):
        raise Broken("\n".join(grown))
