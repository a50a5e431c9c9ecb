"""Stands in for the scheduler and the kubelet. Each pod gets a namespace host of its own.

It starts, probes and stops containers in the kubelet's order, though it probes more often. It
restarts nothing: a container that exits by itself, or fails a liveness probe, fails the test.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

import httpx

from tests.deploy import containers

_NAME = "node"
_TICK_S = 0.5
_PATIENCE_S = 400


class Node:
    """A context manager, for a thread that has entered the control plane's host."""

    def __init__(self, folder, control, volumes, hosts):
        self._folder, self._control, self._volumes = folder, control, volumes
        self._hosts = iter(hosts)
        self._closing = threading.Event()
        self._threads = ThreadPoolExecutor(32)
        self._pods = {}  # by uid, as last listed
        self._work = {}
        self.ready = {}  # the address of each ready pod
        self.stopped = {}  # by pod, the exit status of each container, in order

    def __enter__(self):
        self._control.call("POST", "/api/v1/nodes", {"metadata": {"name": _NAME}})
        self._work[_NAME] = self._threads.submit(self._follow)
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._threads.shutdown()

    def wait(self, condition):
        deadline = time.monotonic() + _PATIENCE_S
        while not (result := condition()):
            for work in [work for work in list(self._work.values()) if work.done()]:
                work.result()
            assert time.monotonic() < deadline, self._control.call("GET", "events")["items"]
            time.sleep(_TICK_S)
        return result

    def _follow(self):
        while not self._closing.wait(_TICK_S):
            for pod in self._control.call("GET", "pods")["items"]:
                uid = pod["metadata"]["uid"]
                self._pods[uid] = pod
                if uid not in self._work:
                    self._work[uid] = self._threads.submit(self._run, pod, next(self._hosts))

    def _run(self, pod, host):
        spec, name, uid = pod["spec"], pod["metadata"]["name"], pod["metadata"]["uid"]
        binding = {"metadata": {"name": name}, "target": {"name": _NAME}}
        self._control.call("POST", f"pods/{name}/binding", binding)
        self._report(name, host, False)
        volumes = {each["name"]: self._volumes.make(pod, each) for each in spec["volumes"]}
        sidecars = spec.get("initContainers", ())
        assert all(each["restartPolicy"] == "Always" for each in sidecars)
        with ExitStack() as stack:
            running = []
            for container in (*sidecars, *spec["containers"]):
                process = containers.process(
                    self._folder / f"{name}-{host.name}" / container["name"],
                    *(host, pod, container, volumes),
                    *(self._volumes.secret, self._control.host.address),
                )
                stack.callback(process.kill)
                process.start()
                running.append((container, process))
                self._closing.wait(container["startupProbe"].get("initialDelaySeconds", 0))
                while not self._passes(host, container, process, "startupProbe"):
                    if self._closing.wait(_TICK_S):
                        return
            while "deletionTimestamp" not in self._pods[uid]["metadata"]:
                assert all(self._passes(host, *each, "livenessProbe") for each in running)
                ready = all(self._passes(host, *each, "readinessProbe") for each in running)
                if ready != (name in self.ready):
                    self._report(name, host, ready)
                if self._closing.wait(4 * _TICK_S if ready else _TICK_S):
                    return
            self._report(name, host, False)
            statuses = self._stop(running, spec["terminationGracePeriodSeconds"])
        self._control.call("DELETE", f"pods/{name}", {"gracePeriodSeconds": 0})
        self.stopped[name] = statuses

    def _stop(self, running, grace_s):
        deadline, statuses = time.monotonic() + grace_s, {}
        for container, process in reversed(running):
            if "lifecycle" in container:
                time.sleep(container["lifecycle"]["preStop"]["sleep"]["seconds"])
            statuses[container["name"]] = process.terminate()
        assert time.monotonic() < deadline, "the kubelet would have killed it"
        return statuses

    def _passes(self, host, container, process, probe):
        assert process.status is None, process.output()
        if probe not in container:
            return True
        url = "http://{}:{port}{path}".format(host.address, **container[probe]["httpGet"])
        try:
            return self._control.http.get(url, headers={"connection": "close"}).is_success
        except httpx.TransportError:
            return False

    def _report(self, name, host, ready):
        since = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        status = {
            "phase": "Running",
            "podIP": host.address,
            "podIPs": [{"ip": host.address}],
            "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": since}],
        }
        self._control.call("PATCH", f"pods/{name}/status", {"status": status})
        if ready:
            self.ready[name] = host.address
        else:
            self.ready.pop(name, None)
