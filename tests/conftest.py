import gc

import pytest

from tests.support.rig import Rig


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as rig:
        yield rig


def pytest_collection_finish():
    """Else each full collection walks all of torch and transformers, and stalls a test's roles."""
    gc.collect()
    gc.freeze()
