"""The role commands on four hosts, with three more for etcd and one for the clients."""

import json
import os
import shutil
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import httpx
from prometheus_client.parser import text_string_to_metric_families

import sdcp
from sdcp.cache.folders import default_shm_dir
from sdcp.models.hub import locate
from tests.support.namespaces import Network
from tests.support.pki import Authority
from tests.support.servers import Etcd, Process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FRONTS, BACKS, STORES = ("front1", "front2"), ("back1", "back2"), ("store1", "store2", "store3")
CLIENTS = "clients"
KEY = "faults"
PATIENCE_S = 180

_PORTS = {"cache": 7000, "router": 7001, "verifier": 7002, "drafter": 7003}
_API_PORT = 8000
_METRICS_OFFSET = 2000
# Small budgets fill early, and short timeouts let a fault of a few seconds outlast them.
_SETTINGS = {
    "served_name": "small",
    "always_speculate": True,
    "router.admission_s": PATIENCE_S,
    "engine.threads": 1,
    "engine.kv_tokens": 2048,
    "draft_engine.threads": 1,
    "draft_engine.kv_tokens": 2048,
    "verifier.prefix_tokens": 512,
    "verifier.proposal_s": 5,
    "drafter.prefix_tokens": 512,
    "cache.memory_bytes": 32 << 20,
    "cache.etcd_timeout_s": 4,
    "cache.retention_s": 180,
    "api.keys": [KEY],
    "api.host": "0.0.0.0",
    "api.port": _API_PORT,
    "api.drain_s": 30,
    "metrics.host": "0.0.0.0",
    "node.ttl_ms": 2500,
    "node.cache_wait_s": PATIENCE_S,
}


class Broken(AssertionError):
    """The cluster did not keep its promise."""


class Cluster:
    """A context manager. Inside it, the thread and those it starts are on the clients' host.

    `processes` are keyed by (role, host).
    """

    def __init__(self, folder, settings=()):
        self._folder, self._settings = Path(folder), _SETTINGS | dict(settings)
        self.network = Network(*FRONTS, *BACKS, *STORES, CLIENTS)
        self.apis = {host: f"http://{self.network[host].address}:{_API_PORT}" for host in FRONTS}
        self.processes = {}

    def __enter__(self):
        model = locate(MODEL)
        with ExitStack() as stack:
            self.shm = Path(tempfile.mkdtemp(prefix="sdcp-faults-", dir=default_shm_dir()))
            stack.callback(shutil.rmtree, self.shm)
            stack.enter_context(patch.dict(os.environ, no_proxy="*"))
            stack.enter_context(self.network)
            stack.enter_context(self.network[CLIENTS].entered())
            self._http = stack.enter_context(
                httpx.Client(headers={"x-api-key": KEY}, trust_env=False, verify=False)
            )
            self._etcd = Etcd(self._folder / "etcd", hosts=[self.network[host] for host in STORES])
            self._lay_out(model)
            for process in self.processes.values():
                stack.callback(process.kill)
                process.start()
            self.wait_until_whole()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _uri(self, role, host):
        return f"https://{self.network[host].address}:{_PORTS[role]}"

    def _lay_out(self, model):
        for host, process in zip(STORES, self._etcd.processes, strict=True):
            self.processes["etcd", host] = process
        authority = Authority(self._folder / "pki")
        settings = {
            "target": model,
            "node.ca": authority.ca,
            "cache.peers": [self._uri("cache", host) for host in FRONTS + BACKS],
            **{f"cache.{key}": value for key, value in self._etcd.options.items()},
            **self._settings,
        }
        config = self._folder / "sdcp.toml"
        config.write_text(
            "".join(f"{k} = {json.dumps(v, default=str)}\n" for k, v in settings.items())
        )
        routers = [f"--router={self._uri('router', host)}" for host in FRONTS]
        trusted = [f"--trust={self._uri('drafter', host)}" for host in FRONTS]

        def add(role, host, *flags):
            cert = authority.credentials(role, self._uri(role, host)).cert
            self.processes[role, host] = Process(
                self._folder / f"{role}-{host}",
                *(sys.executable, "-m", "sdcp", role, "--config", config, "--cert", cert),
                *("--state-dir", self._folder / host, *flags),
                *("--metrics-port", _PORTS[role] + _METRICS_OFFSET),
                host=self.network[host],
                environ={
                    "PYTHONPATH": os.fspath(Path(sdcp.__file__).parents[1]),
                    "SDCP_CACHE_SHM_DIR": os.fspath(self.shm / host),
                },
            )

        for host in FRONTS + BACKS:
            add("cache", host)
        for host in BACKS:
            add("verifier", host, *routers)
        for host, draft in zip(FRONTS, (model, "suffix"), strict=True):
            add("drafter", host, "--draft", draft, *routers)
            add("router", host, *trusted)

    def wait(self, missing, what):
        """Until `missing()` is empty."""
        deadline = time.monotonic() + PATIENCE_S
        while left := missing():
            self.check_running()
            if time.monotonic() > deadline:
                raise Broken(f"waited {PATIENCE_S} s for {what}: {left}")
            time.sleep(0.2)

    def absent(self, names=None):
        """The first of these processes, by default of all, that does not serve."""
        return next((name for name in names or self.processes if not self._serves(*name)), None)

    def wait_until_whole(self, names=None):
        self.wait(lambda: self.absent(names), "processes to serve")

    def _serves(self, role, host):
        try:
            if role == "etcd":
                return self._etcd.ready(STORES.index(host))
            if role == "router":
                return self._http.get(f"{self.apis[host]}/health").is_success
            socket.create_connection((self.network[host].address, _PORTS[role]), 5).close()
            return role == "cache" or all(self._uri(role, host) in self._known(r) for r in FRONTS)
        except (OSError, httpx.HTTPError):
            return False

    def _known(self, router):
        status = self._http.get(f"{self.apis[router]}/sdcp/status").raise_for_status().json()
        return [i["uri"] for i in status["instances"] if i["alive"] and not i.get("draining")]

    def metric(self, role, host, name):
        url = f"http://{self.network[host].address}:{_PORTS[role] + _METRICS_OFFSET}/metrics"
        families = text_string_to_metric_families(self._http.get(url, timeout=PATIENCE_S).text)
        return next(s.value for f in families for s in f.samples if s.name == f"sdcp_{name}")

    def wait_until_idle(self):
        def busy():
            names = [name for name in self.processes if name[0] not in ("cache", "etcd")]
            return [name for name in names if self.metric(*name, "sessions")]

        self.wait(busy, "every session to end")

    def check_running(self):
        for (role, host), process in self.processes.items():
            if (status := process.status) is not None:
                raise Broken(f"{role} on {host} exited with {status}:\n{process.output()[-2000:]}")

    def check_logs(self):
        for (role, host), process in self.processes.items():
            output = process.output()
            if (at := output.find("Traceback (most recent call last)")) >= 0:
                raise Broken(f"{role} on {host} logged:\n{output[max(0, at - 300) : at + 3000]}")

    def logged(self, role, words):
        """How often the processes of a role have logged these words, over all their runs."""
        return sum(p.output().count(words) for (r, _), p in self.processes.items() if r == role)
