import json
import signal
import socket
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from sdcp.models import describe
from sdcp.transport.tls.credentials import Credentials
from tests.support.commands import Served, free_ports, is_running, until
from tests.support.slow_engine import SLOW

KEY = "sesame-4711"


@pytest.mark.full
def test_a_life_and_a_restart(shell, target):
    (shell.brakes / "loading").touch()
    served = Served(shell, "--target", target, "--engine", SLOW, key=KEY)
    until((shell.brakes / "began").exists, "the engine")
    assert served.health() == 503
    (shell.brakes / "loading").unlink()
    served.wait(2)

    card, roster = describe(target), {each["role"]: each for each in served.roster()}
    assert set(roster) == {"router", "verifier", "drafter", "cache"}
    assert {each["pid"] for each in roster.values()} == {served.process.pid}
    assert roster["verifier"]["model"] == card.weights.hex()
    assert roster["drafter"]["tokenizer"] == card.tokenizer.hex()
    assert roster["cache"]["model"] is None

    reply = served.complete(prompt="a private prompt", max_tokens=12)
    session = reply["choices"][0]["sdcp"]["session"]
    assert session in {line.get("session") for line in served.logged()}
    where = ["--state-dir", served.state]
    table = shell.run("status", *where, "--api-key", KEY)
    assert all(roster[role]["uri"] in table for role in ("router", "verifier", "drafter"))
    assert "--api-key" in shell.refusal("status", "--url", served.url)
    assert "another sdcp" in shell.refusal("serve", "--target", target, "--port", 0, *where)

    pki, own = served.state / "pki", shell.folder / "own"
    uri = "https://127.0.0.1:9443"
    shell.run("pki", "issue", "--dir", pki, "--role", "drafter", "--uri", uri, "--out", own)
    served.process.terminate()
    assert served.process.wait() == 0
    assert not shell.leftovers() and not (served.state / "cluster.json").exists()
    text = served.process.log.read_text()
    assert KEY not in text and "private prompt" not in text
    assert {line["level"] for line in served.logged()} == {"info"}

    Served(shell, "--target", target).wait(2)
    issued = Credentials(pki / "ca.crt", own.with_suffix(".crt"), own.with_suffix(".key"))
    assert issued.identity.uri == uri
    assert "the chain holds" in shell.run("log", session, *where)
    assert "no log of session -" in shell.refusal("log", "-" + "A" * 21, *where)


def test_a_taken_port_is_named_before_any_model(shell):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = shell.refusal("serve", "--target", "./absent", "--port", port)
    assert f"127.0.0.1:{port}" in line and "in use" in line


@pytest.mark.full
def test_a_child_that_cannot_start_ends_serve(shell, target):
    flags = ["--processes", "--engine", "tests.support.slow_engine:Broken", "--log-level", "error"]
    line = shell.refusal("serve", "--target", target, "--port", 0, *flags)
    assert "the verifier cannot start" in line and "no memory for auto" in line
    assert not shell.leftovers()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.full
def test_children_are_lean_and_do_not_outlive_a_killed_supervisor(shell, target):
    first = free_ports(4)[0]
    served = Served(shell, "--target", target, "--processes", "--metrics-port", first, key=KEY)
    served.wait(2).complete(prompt="hello", max_tokens=4)
    roster = served.roster()
    assert len({each["pid"] for each in roster} - {served.process.pid}) == 4
    for port, each in enumerate(roster, first):
        assert KEY not in json.dumps(psutil.Process(each["pid"]).cmdline())
        maps = Path(f"/proc/{each['pid']}/maps").read_text()
        assert "_native" in maps and "libtorch" not in maps
        page = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, verify=False).text
        assert ("sdcp_cache_logs 1" if each["role"] == "cache" else "sdcp_sessions") in page

    psutil.Process(roster[-1]["pid"]).suspend()
    served.process.send_signal(signal.SIGKILL)
    until(lambda: not any(is_running(each["pid"]) for each in roster), "the children to end")
    assert not shell.leftovers()
