"""A rank of a real verifier dies or freezes."""

import json
import time

import psutil
import pytest

from tests.support.commands import Served, Shell, is_running, until
from tests.support.slow_engine import SLOW
from tests.support.tiny_models import assert_greedy

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

SPLIT = ["--tensor-parallel", 2, "--device", "cpu", "--threads", 2, "--engine", SLOW]
REQUEST = {"prompt": "once upon", "max_tokens": 200, "temperature": 0}
INSTANCES = 3


def ranks_of(pid):
    return [child for child in psutil.Process(pid).children() if "rank-1" in child.cmdline()]


@pytest.fixture(scope="module", autouse=True)
def patience():
    """Up to four processes import torch at once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.commands.PATIENCE_S", 300)
        yield


@pytest.fixture(scope="module")
def served(tmp_path_factory, target):
    with Shell(tmp_path_factory.mktemp("ranks")) as shell:
        # With so long a TTL, only the verifier's end can move its sessions.
        flags = ["--processes", "--verifiers", 2, "--set", "node.ttl_ms=600000"]
        served = Served(shell, "--target", target, "--draft", target, *SPLIT, *flags)
        served.wait(INSTANCES).shell = shell
        (choice,) = served.complete(**REQUEST)["choices"]
        served.undisturbed = choice["text"]
        log = shell.run("log", choice["sdcp"]["session"], "--state-dir", served.state, "--json")
        assert_greedy(target, list(b"once upon"), json.loads(log)["token_ids"])
        yield served
        pids = [each.pid for each in psutil.Process(served.process.pid).children(recursive=True)]
        served.process.terminate()
        assert served.process.wait() == 0
        until(lambda: not any(map(is_running, pids)), "every process to end")


@pytest.mark.parametrize(
    ("fault", "cause"), [("kill", "rank 1 ended on signal 9"), ("suspend", "rank 1 was silent")]
)
def test_sessions_fail_over(served, fault, cause):
    brake, seen = served.shell.brakes / "slow", len(served.wait(INSTANCES).logged())
    failovers = served.status()["counters"]["failovers"]
    brake.touch()
    stream = served.stream(**REQUEST)
    text = next(stream)
    (pid,) = (line["pid"] for line in served.logged()[seen:] if "opened" in line["message"])
    (rank,) = ranks_of(pid)
    getattr(rank, fault)()
    brake.unlink()
    assert text + "".join(stream) == served.undisturbed
    assert served.status()["counters"]["failovers"] == failovers + 1
    until(lambda: any(cause in line["message"] for line in served.logged()[seen:]), "the cause")
    assert not is_running(pid) and not is_running(rank.pid)


def test_an_idle_server_ends_with_its_last_verifier(shell, target):
    served = Served(shell, "--target", target, "--draft", "none", *SPLIT).wait(1)
    (rank,) = ranks_of(served.process.pid)
    rank.terminate()  # as a service manager does to every process; it is for rank 0 to act on
    time.sleep(0.5)
    served.complete(prompt="a", max_tokens=2)
    rank.suspend()
    assert served.process.wait(60) == 1
    assert "lost its engine: rank 1 was silent" in served.process.log.read_text().splitlines()[-1]
    assert not is_running(rank.pid)


def test_generate_names_a_rank_that_dies(shell, target):
    (shell.brakes / "slow").touch()
    process = shell.start("generate", "once upon", "--raw", "--target", target, *SPLIT)
    assert process.stdout.read(1)
    ranks_of(process.pid)[0].kill()
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and "rank 1 ended on signal 9" in errors.splitlines()[-1]
