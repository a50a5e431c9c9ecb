"""What shows of the tuned path with no GPU: that it compiles, and what its passes launch."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from bench import launches
from sdcp.engine.base import EngineLost, Job
from sdcp.engine.llama.config import parse
from sdcp.engine.torch.tuned import dense
from tests.engine.torch.tuned.compiling import SHAPES

ROOT = Path(__file__).parents[4]
OLDEST_TRITON = ROOT / "target" / "triton-floor"  # .ci/triton installs it
SHARED_BYTES = 99 << 10  # that a program may have on any GPU since Ampere
ONE_LAYER = parse(launches.LLAMA_8B | {"num_hidden_layers": 1})


@pytest.mark.full
@pytest.mark.parametrize("oldest", [True, False], ids=["oldest", "pinned"])
def test_every_kernel_compiles_for_sm_80_and_sm_90_without_spills(oldest):
    environ = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environ |= {"PYTHONPATH": str(OLDEST_TRITON)} if oldest else {}

    def compile_for(capability):
        command = [sys.executable, "-m", "tests.engine.torch.tuned.compiling", capability, *SHAPES]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=environ))

    with ThreadPoolExecutor() as pool:
        for found in pool.map(compile_for, ["80", "90"]):
            assert found["triton"].startswith("3.6.") == oldest
            assert len({each["kernel"] for each in found["kernels"]}) == 8
            assert [k for k in found["kernels"] if k["spilled"] or k["shared"] > SHARED_BYTES] == []


def test_the_counts_of_a_round(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["launches", "--json"])
    monkeypatch.setitem(launches.LLAMA_8B, "num_hidden_layers", 3)
    launches.main()
    found = json.loads(capsys.readouterr().out)
    assert 8 <= found["kernels_per_layer"] <= 10 and found["kv_bytes_copied"] == 0
    assert {count for name, count in found.items() if name.startswith("fetches")} == {1}


def test_the_fake_device_notices_copies_fetches_and_tensors_of_the_host():
    with launches.fake_gpu() as recorder:
        scorer = launches.fake_scorer(ONE_LAYER, torch.bfloat16, recorder)
        logits = scorer.score([Job(0, 0, [1, 2], 2)])
        recorder.take()
        logits.top()
        recorder.kv[0].index_select(0, torch.arange(16, device="cuda:0"))
        counts = recorder.take()
        assert (counts.fetches, counts.kv_bytes_copied) == (2, 16 * 1024 * 2)
        with pytest.raises(ValueError, match="_add_norm was given a tensor of the host"):
            dense.add_norm(torch.empty(2, 8, device="cuda:0"), None, torch.ones(8), 1e-5)


@pytest.mark.parametrize("lasts", [True, False])
def test_only_an_error_that_lasts_loses_the_engine(lasts):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with launches.fake_gpu() as recorder:
        scorer = launches.fake_scorer(ONE_LAYER, torch.bfloat16, recorder)
        recorder.launch = fail
        torch.cuda.Stream().synchronize.side_effect = fail if lasts else None
        with pytest.raises(EngineLost if lasts else RuntimeError, match="illegal memory access"):
            scorer.score([Job(0, 0, [1], 1)])
