import pytest

from tests.engines import checkpoints
from tests.engines.serving import EngineShell


@pytest.fixture
def vllm(tmp_path):
    with EngineShell(tmp_path, "vllm") as shell:
        yield shell


@pytest.fixture
def llama(tmp_path):
    with EngineShell(tmp_path, "llama.cpp") as shell:
        yield shell


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return checkpoints.dense(tmp_path_factory.mktemp("dense"), num_hidden_layers=3)


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return checkpoints.hybrid(tmp_path_factory.mktemp("hybrid"))
