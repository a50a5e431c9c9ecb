"""Real processes die or freeze in mid-generation, and the client's text does not change."""

import asyncio
import json
import os
import re
import signal

import pytest

from sdcp._native import wire
from sdcp.transport.h2.client import Http2Client
from sdcp.transport.tls.pki import issue
from tests.support.commands import Served, Shell, is_running, until
from tests.support.slow_engine import SLOW

REQUESTS = {
    "greedy": {"prompt": "once upon", "max_tokens": 240, "temperature": 0},
    "seeded": {"prompt": "once upon", "max_tokens": 240, "temperature": 1, "seed": 7},
}
INSTANCES = 3
OPENED, ENDED = r"opened at epoch (\d+)", r"ended after (\d+) tokens"


def serve_undisturbed(shell, target, draft):
    """Starts two verifiers and a drafter, and notes their answers when nothing fails."""
    flags = ["--processes", "--verifiers", 2, "--engine", SLOW, "--set", "node.ttl_ms=1500"]
    served = Served(shell, "--target", target, "--draft", draft, *flags).wait(INSTANCES)
    served.shell = shell
    served.undisturbed = {
        name: served.complete(**body)["choices"][0]["text"] for name, body in REQUESTS.items()
    }
    assert len(set(served.undisturbed.values())) == 2
    return served


@pytest.fixture(scope="module")
def served(tmp_path_factory, target):
    with Shell(tmp_path_factory.mktemp("faults")) as shell:
        served = serve_undisturbed(shell, target, target)
        yield served
        pids = served.pids().values()
        served.process.send_signal(signal.SIGINT)
        assert served.process.wait() == 0
        assert not any(map(is_running, pids)) and not shell.leftovers()


class Midway:
    """Both requests, begun and crawling until `finish`."""

    def __init__(self, served):
        self._served = served.wait(INSTANCES)
        self._brake = served.shell.brakes / "slow"
        self._brake.touch()
        seen = len(served.logged())
        self._streams = {name: served.stream(**body) for name, body in REQUESTS.items()}
        self._texts = dict.fromkeys(REQUESTS, "")
        self.advance()
        opened = [line for line in served.logged()[seen:] if "opened" in line["message"]]
        self.verifier_of = {line["session"]: line["pid"] for line in opened}
        assert len(self.verifier_of) == 2

    def advance(self):
        for name, stream in self._streams.items():
            self._texts[name] += next(stream)

    def finish(self):
        assert self._served.status()["sessions"] == 2
        self._brake.unlink()
        texts = {name: self._texts[name] + "".join(rest) for name, rest in self._streams.items()}
        assert texts == self._served.undisturbed


def wait_for_return(served, before, victims):
    def replaced():
        now = served.pids()
        assert now.keys() == before.keys()
        return {pid for uri, pid in before.items() if now[uri] != pid} == victims

    until(replaced, "the new pids")
    assert all(map(is_running, served.pids().values()))
    served.wait(INSTANCES)


def commit_log(served, session):
    return json.loads(served.shell.run("log", session, "--state-dir", served.state, "--json"))


@pytest.mark.parametrize(
    "role",
    [*(pytest.param(role, marks=pytest.mark.full) for role in ("drafter", "cache")), "verifier"],
)
def test_sigkill(served, role):
    midway, before = Midway(served), served.pids()
    victims = {each["pid"] for each in served.roster() if each["role"] == role}
    if role == "verifier":
        victims = set(midway.verifier_of.values())
    failovers = served.status()["counters"]["failovers"]
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    midway.finish()
    if role == "verifier":
        assert served.status()["counters"]["failovers"] >= failovers + 2
    wait_for_return(served, before, victims)
    assert served.complete(**REQUESTS["seeded"])["choices"][0]["sdcp"]["accepted"] > 0


def released_by(served, verifier, session):
    """How many tokens a verifier hands to whoever asks as a router."""

    async def ask():
        files = issue(served.state / "pki", "router", "https://127.0.0.1:1", served.state / "test")
        client = Http2Client(files)
        try:
            url = f"{verifier}/sessions/{session}/output?from=0"
            return await client.request("GET", url, role="verifier", timeout_s=30)
        finally:
            await client.close()

    response = asyncio.run(ask())
    assert response.status in (200, 404, 409), response.body
    return len(wire.decode("output", response.body)["tokens"]) if response.status == 200 else 0


@pytest.mark.parametrize("which", [0, 1], ids=list(REQUESTS))
@pytest.mark.full
def test_a_verifier_that_wakes_after_its_replacement_commits_nothing(served, which):
    midway, before = Midway(served), served.pids()
    session, pid = list(midway.verifier_of.items())[which]
    (uri,) = (uri for uri, each in before.items() if each == pid)

    def numbers(pattern, pids):
        """The number in each matching line that these processes logged about the session."""
        lines = (line for line in served.logged() if line.get("session") == session)
        found = (re.match(pattern, line["message"]) for line in lines if line["pid"] in pids)
        return [int(match[1]) for match in found if match]

    os.kill(pid, signal.SIGSTOP)
    try:
        until(lambda: numbers(OPENED, set(before.values()) - {pid}), "another verifier")
    finally:
        os.kill(pid, signal.SIGCONT)
    served.wait(INSTANCES)
    midway.finish()

    log = commit_log(served, session)
    assert log["verified"] and log["from_start"] and len(log["token_ids"]) == 240
    epochs = [record["epoch"] for record in log["records"]]
    assert epochs == sorted(epochs) and epochs[-1] > epochs[0]
    rounds = (record for record in log["records"] if "committed" in record)
    committed_by = {record["epoch"]: record["committed"] for record in rounds}
    # If it was stopped between two rounds, it meets the fence only once it stops waiting for one.
    ended = until(lambda: numbers(ENDED, {pid}), "the woken verifier to end the session")
    assert ended[0] <= committed_by[epochs[0]]
    # Once awake it is a new and idle verifier, so the router may move the session back to it.
    last_own = numbers(OPENED, {pid})[-1]
    most = max(count for epoch, count in committed_by.items() if epoch <= last_own)
    assert released_by(served, uri, session) <= most
    assert served.pids() == before


def test_a_dead_router_comes_back(served):
    before = served.wait(INSTANCES).pids()
    (pid,) = (each["pid"] for each in served.roster() if each["role"] == "router")
    os.kill(pid, signal.SIGKILL)
    wait_for_return(served, before, {pid})
    reply = served.complete(**REQUESTS["seeded"])
    assert reply["choices"][0]["text"] == served.undisturbed["seeded"]
