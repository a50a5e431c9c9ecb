"""The engines that stand in for an H100, under a real server."""

import re
import subprocess
import sys

import pytest

from bench.gpu.stages import ROOT


@pytest.mark.full
def test_each_contender_writes_the_dictated_text_and_only_one_is_drafted():
    command = [sys.executable, "-m", "bench.overhead", "--runs", "1", "--streams", "1"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)  # a wrong token fails it
    rows = [re.split(r" *\| *", line) for line in printed.splitlines() if line.startswith("| 1 x")]
    tokens_a_round = {row[2]: float(row[6]) for row in rows[3:]}
    assert tokens_a_round.pop("with the drafter") > 1.5
    assert tokens_a_round == {"one step a pass": 1, "multi-step": 1}
