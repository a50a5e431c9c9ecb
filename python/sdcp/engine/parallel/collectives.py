"""Sums and gathers across the ranks of one machine: NCCL between GPUs, gloo between processes.

The group is not torch's default one, so a process can lead several, beside its own use of torch.
"""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

_MEETING = timedelta(seconds=60)  # every rank has loaded by then
_WAITING = timedelta(minutes=10)  # for a rank that lives, but whose device hangs

_dist: Any = torch.distributed  # which names it has depends on how torch was built


class Group:
    """A process group. Its ranks meet in `store`, an empty file's descriptor that stays open."""

    def __init__(self, store: int, rank: int, size: int, device: str) -> None:
        self.rank, self.size = rank, size
        self._on_gpu = device != "cpu"
        meeting = _dist.FileStore(f"/proc/self/fd/{store}", -1)
        meeting.set_timeout(_MEETING)
        if self._on_gpu:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            options = _dist.ProcessGroupNCCL.Options()
            options._timeout = _WAITING
            self._backend = _dist.ProcessGroupNCCL(meeting, rank, size, options)
        else:
            options = _dist.ProcessGroupGloo._Options()
            options._devices = [_dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = _MEETING
            self._backend = _dist.ProcessGroupGloo(meeting, rank, size, options)
        self._summing, self._gathering = _dist.AllreduceOptions(), _dist.GatherOptions()
        self._summing.timeout = self._gathering.timeout = _WAITING
        self._gathering.rootRank = 0

    def sum(self, part: Tensor) -> Tensor:
        """Sums over all ranks, in place. Every rank gets the same bits."""
        if part.numel():
            self._backend.allreduce([part], self._summing).wait()
        return part

    def gather(self, part: Tensor) -> list[Tensor]:
        """Rank 0 gets every rank's part, and the others get nothing. The parts have one shape."""
        parts = [torch.empty_like(part) for _ in range(self.size if self.rank == 0 else 0)]
        if part.numel():
            self._backend.gather([parts] if parts else [], [part], self._gathering).wait()
        return parts

    def abort(self) -> None:
        """Stops NCCL's wait for a dead peer, from any thread. gloo notices one by itself."""
        if self._on_gpu:
            self._backend.abort()


def backend_missing(device: str) -> str | None:
    name = "gloo" if device == "cpu" else "nccl"
    return None if _dist.is_available() and getattr(_dist, f"is_{name}_available")() else name
