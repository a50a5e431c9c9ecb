import pytest
import torch


@pytest.fixture(autouse=True)
def short_check_at_load(request, monkeypatch):
    """Under Triton's interpreter the tuned path's whole check would take a minute for each load."""
    if request.node.get_closest_marker("full") and not torch.cuda.is_available():
        monkeypatch.setattr("sdcp.engine.torch.tuned.scorer.CHECKED_TOKENS", 4)
