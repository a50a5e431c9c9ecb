"""Names the device, and measures the bandwidth of its memory."""

import time
from importlib.metadata import version

import torch

from bench.measure import hardware
from sdcp.errors import SdcpError

_COPIES = 10


def describe(device: str) -> str:
    if device == "cuda" and not torch.cuda.is_available():
        raise SdcpError(f"torch {torch.__version__} sees no CUDA device")
    name = torch.cuda.get_device_name() if device == "cuda" else "no GPU"
    return (
        f"{name}, torch {torch.__version__}, transformers {version('transformers')}; {hardware()}"
    )


def copy_bytes_per_s(device: str) -> float:
    """The bytes that a copy far larger than any cache reads and writes a second, at best."""
    source = torch.ones(1 << (29 if device == "cuda" else 23), dtype=torch.int32, device=device)
    copy = torch.empty_like(source)

    def sample_s() -> float:
        began = time.perf_counter()
        for _ in range(_COPIES):
            copy.copy_(source)
        copy[0].item()  # waits for the device
        return time.perf_counter() - began

    return 2 * source.nbytes * _COPIES / min(sample_s() for _ in range(5))
