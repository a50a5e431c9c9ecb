import gc
import os

import pytest
import torch

from sdcp.drafter.length import Plan
from sdcp.models import conversion, conversion_child
from tests.support.rig import Rig

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


@pytest.fixture(scope="session", autouse=True)
def ask_transformers():
    """Tokenizers are built in this process, to save a child's 2 s each. Gives the real function."""
    real = conversion._ask_transformers
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversion, "_ask_transformers", conversion_child.build)
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        yield real


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def longest_drafts(monkeypatch):
    """Draft models in this process fill each proposal. Else its length follows measured times."""
    monkeypatch.setattr(Plan, "worth_more", lambda plan, drafted, *_: drafted < len(plan._round_s))


def pytest_collection_finish():
    """Else each full collection walks all of torch and transformers, and stalls a test's roles."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Else Triton's bindings print a list of their objects as leaked."""
    gc.unfreeze()
