"""A verifier on vLLM whose target is split over processes, and over hosts."""

import psutil
import pytest

from tests.engines.checks import (
    OTHER,
    ask,
    check_fails_when_broken,
    check_prompt_logprobs,
    check_rollback,
)
from tests.engines.serving import ORACLE
from tests.support.commands import until
from tests.support.namespaces import Network

pytestmark = [pytest.mark.full, pytest.mark.vllm, pytest.mark.timeout(600)]


def test_two_tensor_parallel_ranks(vllm, dense):
    api = vllm.serve(dense, "--engine", "vllm", "--tensor-parallel", 2, "--draft", dense, *ORACLE)
    assert api.alive()[0]["device"] == "cpu x2"
    check_rollback(api, dense)
    check_prompt_logprobs(api, dense)
    penalised = ask(api, OTHER, max_tokens=20, presence_penalty=2, logit_bias={"5": 100})
    assert penalised["ids"] == [5] * 20
    check_fails_when_broken(api, dense, vllm.fault, "attention")

    children = psutil.Process(api.process.pid).children()
    next(child for child in children if "Worker" in child.name()).kill()
    assert api.process.wait(60) == 1
    assert "lost its engine" in api.process.log.read_text()


def test_a_pipeline_over_two_hosts(vllm, dense):
    with Network("first", "second") as network:
        spread = {"pipeline_parallel_size": 2, "nnodes": 2, "master_addr": network["first"].address}
        with network["second"].entered():
            worker = vllm.daemon("worker", *vllm.flags(dense, node_rank=1, **spread))
        with network["first"].entered():
            api = vllm.serve(dense, "--draft", dense, *ORACLE, **spread)
            check_rollback(api, dense)
            check_prompt_logprobs(api, dense)
            check_fails_when_broken(api, dense, vllm.fault, "attention")
        network.partition(["second"])
        until(lambda: None not in (worker.poll(), api.process.poll()), "both to end")
        assert "the worker has lost its engine" in worker.log.read_text()
        assert "the verifier has lost its engine" in api.process.log.read_text()
