import os
import signal

import pytest

from tests.support.commands import Served, is_running, until


@pytest.mark.full
def test_serve_replaces_a_frozen_child_and_no_other(shell, target):
    served = Served(shell, "--target", target, "--processes", "--set", "node.frozen_s=4").wait(2)
    before = served.pids()
    (verifier,) = (each for each in served.roster() if each["role"] == "verifier")
    os.kill(verifier["pid"], signal.SIGSTOP)
    until(lambda: served.pids() != before, "a new process")
    assert not is_running(verifier["pid"])
    assert any("was frozen for 4 s" in line["message"] for line in served.logged())
    assert served.wait(2).complete(prompt="hi", max_tokens=3)["usage"]["completion_tokens"] == 3
    assert [uri for uri, pid in served.pids().items() if pid != before[uri]] == [verifier["uri"]]
