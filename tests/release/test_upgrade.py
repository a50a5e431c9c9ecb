"""The current code resumes what an earlier release began, and shares a cluster with it."""

import json
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.release import previous
from tests.support.commands import ROOT, Api, Served, Shell, free_ports, until
from tests.support.pki import Authority
from tests.support.slow_engine import SLOW

pytestmark = [
    pytest.mark.full,
    pytest.mark.timeout(1200),  # the first test builds the release
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]

LENGTH = 240
M_MAX = 4
IN_FLIGHT = 3 * (M_MAX + 1)  # tokens that may still come from the work of a killed process
REQUESTS = {"greedy": {"temperature": 0}, "seeded": {"temperature": 1, "seed": 7}}
COMMON = {
    "prompt": "once upon",
    "max_tokens": LENGTH,
    "ignore_eos": True,
    "stream": True,
    "sdcp": {"resumable": True, "tokens": True, "m_max": M_MAX},
}


class Code:
    """One version of sdcp, whose package lies in `folder`."""

    def __init__(self, folder, environ=()):
        self.folder, self.environ = folder.resolve(), environ

    def assert_runs_in(self, process):
        """The extension module is inside the package, so its path shows which one was imported."""
        maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        paths = {Path(line.split(maxsplit=5)[5]) for line in maps if "/sdcp/_native" in line}
        assert {path.parents[1] for path in paths} == {self.folder}


NEW = Code(ROOT / "python")


class Stream:
    """A resumable completion, read by a thread so that `tokens` keeps up with the server."""

    def __init__(self, api, sampling):
        self.tokens, self.text, self.finishes = [], "", []
        self.response_id = self.last_event_id = self.session = None
        self._read(api, "POST", "/v1/completions", json=COMMON | sampling)

    def resume(self, api):
        """Goes on at another server, after the connection has broken in mid-stream."""
        self._reader.join()
        assert isinstance(self._error, httpx.TransportError), self._error
        assert 0 < len(self.tokens) < LENGTH
        path = f"/sdcp/requests/{self.response_id}/stream"
        self._read(api, "GET", path, headers={"Last-Event-ID": self.last_event_id})

    def output(self):
        """Waits for the end, and returns what must not depend on any fault."""
        self._reader.join()
        assert self._error is None, self._error
        return [token["id"] for token in self.tokens], self.text, self.finishes

    def wait_for_accepted(self, start=0):
        """Waits until a draft token has been accepted at position `start` or later."""

        def found():
            return any(token["origin"] == "accepted" for token in self.tokens[start:])

        until(lambda: found() or not self._reader.is_alive(), "an accepted draft token")
        assert found(), self._error or self.tokens[start:]

    def _read(self, api, *request, **options):
        def read():
            try:
                with api.http.stream(*request, **options) as response:
                    assert response.is_success, response.read()
                    self._take_events(response.iter_lines())
            except Exception as error:
                self._error = error

        self._error = None
        self._reader = threading.Thread(target=read, daemon=True)
        self._reader.start()

    def _take_events(self, lines):
        fields = {}
        for line in lines:
            if line:
                name, _, value = line.partition(": ")
                fields[name] = value
                continue
            if fields.get("data", "[DONE]") != "[DONE]":
                self._take(json.loads(fields["data"]))
                self.last_event_id = fields["id"]
            fields = {}

    def _take(self, event):
        assert "error" not in event, event
        self.response_id = event["id"]
        (choice,) = event["choices"]
        self.text += choice["text"]
        self.tokens += choice.get("sdcp", {}).get("tokens", ())
        if choice["finish_reason"]:
            self.finishes.append(choice["finish_reason"])
            self.session = choice["sdcp"]["session"]


def begin(api):
    """Starts each of the requests, and waits until each has had a draft token accepted."""
    streams = {name: Stream(api, sampling) for name, sampling in REQUESTS.items()}
    for stream in streams.values():
        stream.wait_for_accepted()
    return streams


def kill_midway(process, streams):
    """Kills a process, and returns the position from which every token is its successor's work."""
    process.kill()
    process.wait()
    cut = max(len(stream.tokens) for stream in streams.values()) + IN_FLIGHT
    assert cut < LENGTH - IN_FLIGHT, "the streams were nearly over"
    return cut


def assert_finish(streams, cut, undisturbed):
    """The outputs are the undisturbed ones, and speculation went on after the cut."""
    assert {name: stream.output() for name, stream in streams.items()} == undisturbed
    for stream in streams.values():
        stream.wait_for_accepted(cut)


def assert_noted(api, kind, streams, about=""):
    """The router has an incident of this kind for each stream."""
    incidents = api.status()["incidents"]
    noted = {i["session"] for i in incidents if i["kind"] == kind and about in i["detail"]}
    assert {stream.session for stream in streams.values()} <= noted, incidents


@contextmanager
def crawling(shell):
    brake = shell.brakes / "slow"
    brake.touch()
    try:
        yield
    finally:
        brake.unlink()


def serve(shell, target, code):
    flags = ["--target", target, "--draft", target, "--engine", SLOW]
    served = Served(shell, *flags, environ=code.environ).wait(2)
    code.assert_runs_in(served.process)
    return served


@pytest.fixture(scope="module", params=previous.RELEASES)
def old(request):
    folder = previous.installed(request.param)
    return Code(folder, {"PYTHONPATH": str(folder)})


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, target, old):
    """The release's own output for each request, with no fault."""
    with Shell(tmp_path_factory.mktemp("undisturbed")) as own:
        outputs = {name: each.output() for name, each in begin(serve(own, target, old)).items()}
    assert all(len(tokens) == LENGTH for tokens, _, _ in outputs.values())
    assert outputs["greedy"] != outputs["seeded"]
    return outputs


def test_a_stream_resumes_from_a_releases_state_folder(shell, target, old, undisturbed):
    before = serve(shell, target, old)
    with crawling(shell):
        streams = begin(before)
        cut = kill_midway(before.process, streams)
    after = serve(shell, target, NEW)
    for stream in streams.values():
        stream.resume(after)
    assert_finish(streams, cut, undisturbed)
    assert_noted(after, "adopted", streams)


class Cluster:
    """An old and a new instance of each role, started when first needed.

    Instances are keyed by (role, code). Each cache daemon has a state folder, as if on a host of
    its own. Verifiers and drafters use the other version's daemon. Both routers use that of
    `first`, since they must share a log store.
    """

    def __init__(self, shell, model, first, second):
        self.shell, self.first, self.second = shell, first, second
        self.processes, self._model = {}, model
        roles = ("cache", "router", "verifier", "drafter")
        keys = [(role, code) for role in roles for code in (first, second)]
        ports = zip(keys, free_ports(len(keys)), strict=True)
        self.uris = {key: f"https://127.0.0.1:{port}" for key, port in ports}
        self._api_ports = dict(zip((first, second), free_ports(2), strict=True))
        self._authority = Authority(shell.folder / "pki")
        settings = {
            "target": model,
            "engine.factory": SLOW,
            "engine.threads": 1,
            "draft_engine.threads": 1,
            "node.ca": self._authority.ca,
            "node.ttl_ms": 2000,
            "node.routers": self._both("router"),
            "cache.peers": self._both("cache"),
        }
        self._config = shell.folder / "sdcp.toml"
        self._config.write_text(
            "".join(f"{k} = {json.dumps(v, default=str)}\n" for k, v in settings.items())
        )

    def _both(self, role):
        return [self.uris[role, code] for code in (self.first, self.second)]

    def _start(self, role, code):
        beside_first = {"cache": code is self.first, "router": True}.get(role, code is self.second)
        cert = self._authority.credentials(role, self.uris[role, code]).cert
        flags = ["--config", self._config, "--cert", cert]
        flags += ["--state-dir", "a" if beside_first else "b"]
        if role == "router":
            flags += ["--port", self._api_ports[code]]
            flags += [f"--trust={uri}" for uri in self._both("drafter")]
        elif role == "drafter":
            flags += ["--draft", self._model]
        self.processes[role, code] = self.shell.daemon(role, *flags, environ=code.environ)

    def use(self, routers, verifiers, drafters):
        """Runs these versions of each role and freezes the rest, so that sessions go to them.

        Returns each router's API, once it sees exactly those instances.
        """
        workers = [("verifier", c) for c in verifiers] + [("drafter", c) for c in drafters]
        wanted = [("cache", self.first), ("cache", self.second), *workers]
        wanted += [("router", code) for code in routers]
        self.processes = {key: p for key, p in self.processes.items() if p.returncode is None}
        for key, process in self.processes.items():
            process.send_signal(signal.SIGCONT if key in wanted else signal.SIGSTOP)
        for key in wanted:
            if key not in self.processes:
                self._start(*key)
        apis = [Api(self._api_ports[code], self.processes["router", code]) for code in routers]
        expected = {self.uris[key] for key in workers}

        def ready():
            for process in self.processes.values():
                assert process.poll() is None, process.log.read_text()
            return all(
                api.health() == 200 and {each["uri"] for each in api.alive()} == expected
                for api in apis
            )

        until(ready, f"exactly {expected}")
        for role, code in wanted:
            code.assert_runs_in(self.processes[role, code])
        return apis


@pytest.fixture(scope="module", params=["old_to_new", "new_to_old"])
def cluster(request, tmp_path_factory, target, old):
    order = (old, NEW) if request.param == "old_to_new" else (NEW, old)
    with Shell(tmp_path_factory.mktemp("mixed")) as own:
        yield Cluster(own, target, *order)


def test_router_failover(undisturbed, cluster):
    """The verifier and the drafter are of different versions throughout."""
    first, second = cluster.first, cluster.second
    before, after = cluster.use([first, second], verifiers=[first], drafters=[second])
    with crawling(cluster.shell):
        streams = begin(before)
        cut = kill_midway(before.process, streams)
        for stream in streams.values():
            stream.resume(after)
        for stream in streams.values():  # until then, the verifier could finish on its own
            stream.wait_for_accepted(cut)
    assert_finish(streams, cut, undisturbed)
    assert_noted(after, "adopted", streams)


def test_verifier_failover(undisturbed, cluster):
    """The verifier that takes over accepts drafts from the other version."""
    first, second = cluster.first, cluster.second
    cluster.use([second], verifiers=[first, second], drafters=[first])  # loads the standby
    (api,) = cluster.use([second], verifiers=[first], drafters=[first])
    with crawling(cluster.shell):
        streams = begin(api)
        cluster.use([second], verifiers=[first, second], drafters=[first])
        cut = kill_midway(cluster.processes["verifier", first], streams)
    assert_finish(streams, cut, undisturbed)
    assert_noted(api, "failover", streams, about=cluster.uris["verifier", first])


def test_drafter_failover(undisturbed, cluster):
    """The verifier accepts drafts from the other version, and then from its own."""
    first, second = cluster.first, cluster.second
    cluster.use([second], verifiers=[second], drafters=[first, second])  # loads the standby
    (api,) = cluster.use([second], verifiers=[second], drafters=[first])
    with crawling(cluster.shell):
        streams = begin(api)
        cluster.use([second], verifiers=[second], drafters=[first, second])
        cut = kill_midway(cluster.processes["drafter", first], streams)
        for stream in streams.values():  # at full speed, the verifier could finish on its own
            stream.wait_for_accepted(cut)
    assert_finish(streams, cut, undisturbed)
