"""`DeviceLogits` in torch. A reduction is made once for a whole pass, when first asked for."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp.engine.base import Coupling, Logits
from sdcp.engine.torch.compute import fetch

TOP_TOKENS = 512
CEILING_TOKENS = 32  # this many neighbours share one ceiling
# Further temperatures reduce only their own rows, or a pass's cost would be quadratic.
MAX_SHARED_TEMPERATURES = 4


def deliver(logits: Tensor, keep_on_device: bool) -> Logits:
    """Turns a tensor into `Logits`. It waits for the device, so that a pass can be timed."""
    if keep_on_device:
        return TorchLogits(PassLogits(logits), range(len(logits)))
    return fetch(logits.contiguous()) if logits.is_cuda else logits.float().contiguous().numpy()


class Reductions(Protocol):
    """One pass's logits, wherever they are, as `TorchLogits` reads them."""

    vocab: int
    best: tuple[NDArray[np.int64], NDArray[np.float32]]
    coupled: Sequence[tuple[Coupling, int] | None]  # each row's token, where it is known

    @property
    def top(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]: ...

    @property
    def ceilings(self) -> NDArray[np.float32]: ...

    def level(self, temperature: float, rows: slice) -> NDArray[np.float32]: ...

    def fetch(self, rows: slice) -> NDArray[np.float32]: ...


class PassLogits:
    """The `Reductions` of a tensor in this process."""

    def __init__(
        self,
        logits: Tensor,
        best: tuple[NDArray[np.int64], NDArray[np.float32]] | None = None,
        coupled: Sequence[tuple[Coupling, int] | None] = (),
    ) -> None:
        self.logits, self.coupled = logits, coupled
        self.vocab = logits.shape[1]
        self._levels: dict[float, NDArray[np.float32]] = {}
        if best is None:
            confidence = logits.softmax(-1, dtype=torch.float32).amax(-1)
            best = fetch(logits.argmax(-1)), fetch(confidence)
        self.best = best

    @cached_property
    def _top(self) -> tuple[Tensor, Tensor]:
        values, ids = self.logits.topk(min(TOP_TOKENS, self.logits.shape[1]))
        return ids, values

    @cached_property
    def top(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        ids, values = self._top
        return fetch(ids.int()).astype(np.int64), fetch(values)

    @cached_property
    def ceilings(self) -> NDArray[np.float32]:
        rest = self._rest(slice(None))[:, None]
        return fetch(torch.max_pool1d(rest, CEILING_TOKENS, ceil_mode=True)[:, 0])

    def fetch(self, rows: slice) -> NDArray[np.float32]:
        return fetch(self.logits[rows])

    def level(self, temperature: float, rows: slice) -> NDArray[np.float32]:
        if temperature not in self._levels:
            if len(self._levels) == MAX_SHARED_TEMPERATURES:
                return self._level(temperature, rows)
            self._levels[temperature] = self._level(temperature, slice(None))
        return self._levels[temperature][rows]

    def _level(self, temperature: float, rows: slice) -> NDArray[np.float32]:
        values = self._top[1][rows].float()
        count = max(1, self.logits.shape[1] - values.shape[1])
        total = ((self._rest(rows) - values[:, :1]) / temperature).logsumexp(-1)
        level = values[:, 0] + temperature * (total - math.log(count))
        return fetch(level.minimum(values[:, -1]))  # rounding must not lift it into the top

    def _rest(self, rows: slice) -> Tensor:
        return self.logits[rows].scatter(1, self._top[0][rows], -torch.inf)


class TorchLogits:
    """Some rows of one pass's logits, left on the device."""

    def __init__(self, whole: Reductions, rows: range, single: bool = False) -> None:
        self.vocab = whole.vocab
        self._whole = whole
        self._range = rows
        self._rows = slice(rows.start, rows.stop, rows.step)
        self._single = single

    def __len__(self) -> int:
        return len(self._range)

    def __getitem__(self, rows: int | slice) -> "TorchLogits":
        if isinstance(rows, slice):
            return TorchLogits(self._whole, self._range[rows])
        row = self._range[rows]
        return TorchLogits(self._whole, range(row, row + 1), single=True)

    def __iter__(self) -> Iterator["TorchLogits"]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NDArray[np.float32]:
        if copy is False:
            raise ValueError("logits cannot leave the device without a copy")
        rows = self._whole.fetch(self._rows)
        return rows[0] if self._single else rows

    def best(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        ids, confidence = self._whole.best
        return ids[self._rows], confidence[self._rows]

    def coupled(self, coupling: Coupling) -> list[int] | None:
        known = filter(None, self._whole.coupled[self._rows])
        tokens = [token for picked_with, token in known if picked_with == coupling]
        return tokens if len(tokens) == len(self) else None

    def top(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        ids, values = self._whole.top
        return ids[self._rows], values[self._rows]

    def rest_level(self, temperature: float) -> NDArray[np.float32]:
        return self._whole.level(temperature, self._rows)

    def rest_ceiling(self) -> NDArray[np.float32]:
        wide = self._whole.ceilings[self._rows].repeat(CEILING_TOKENS, axis=1)
        return np.ascontiguousarray(wide[:, : self.vocab])
