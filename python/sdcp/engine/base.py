"""What the drafter and the verifier ask of an engine. Importing this does not import torch."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from sdcp.errors import SdcpError
from sdcp.limits import NonNegativeInt, PositiveInt, between


class UnsupportedModel(SdcpError):
    """The engine cannot score this checkpoint, or not on the device or dtype asked for."""


class EngineLost(SdcpError):
    """A scorer has lost its device, or one of its `Spread` parts, and will never score again."""

    raised = False  # a part raised an exception, rather than died or fell silent


@dataclass(frozen=True)
class EngineOptions:
    """An engine class is called with the model's folder and these."""

    device: str = "auto"
    # auto, float32, bfloat16, float16 or int8. Only int8 may lose what the checkpoint holds,
    # unless a narrower float is named; where an engine has no int8 it treats that as auto.
    dtype: str = "auto"
    threads: Annotated[int, between(0, 1024)] = 0  # 0: every core that the process may use
    kv_tokens: NonNegativeInt = 0  # 0: what a share of the free memory holds
    tensor_parallel: PositiveInt = 1  # processes, and on CUDA devices, that share the model
    # These apply on CUDA.
    device_logits: bool = True  # `score` returns `DeviceLogits`
    cuda_graphs: bool = False  # ignored, as is the next: `tuned` does what both did
    flex_attention: bool = False
    # The engine's part of its host's budget, for KV on the CPU without `kv_tokens`. 0: none is set.
    host_kv_bytes: NonNegativeInt = 0
    tuned: bool = True  # on CUDA, the Llama family runs on our own kernels and in CUDA graphs
    # For KV on a GPU without `kv_tokens`: the weights of all engines there, with 0 those of this
    # process; and this engine's share of what they leave.
    device_weight_bytes: NonNegativeInt = 0
    device_kv_share: Annotated[float, between(0, 1)] = 0.35
    max_model_len: NonNegativeInt = 0  # no sequence is longer than this; 0: the model's context


class Coupling(NamedTuple):
    """What rule 192 needs to pick a sequence's tokens. No number is past 2**31 - 1."""

    key: bytes
    prompt_tokens: int
    temperature_milli: int  # above 0
    top_k: int
    top_p_milli: int  # above 0


class _JobFields(NamedTuple):
    sequence: int  # any number; a new one starts empty
    start: int  # positions to keep, at most what the sequence holds; the rest are rolled back
    tokens: Sequence[int]  # at least one, for the positions from `start` on
    rows: int  # logits are wanted after each of the last `rows` tokens; may be 0


class Job(_JobFields):
    """One sequence's part of a forward pass. It unpacks as (sequence, start, tokens, rows)."""

    # No later job of the sequence starts below this position, unless the sequence is released.
    # An engine with recurrent state needs no checkpoint before it.
    committed = 0
    adapter: bytes | None = None  # `Adapter.model` of the sequence's LoRA adapter, if it has one
    coupling: Coupling | None = None  # with which its rows will probably be sampled

    def __new__(
        cls, sequence: int, start: int, tokens: Sequence[int], rows: int, committed: int = 0
    ) -> "Job":
        job = tuple.__new__(cls, (sequence, start, tokens, rows))
        job.committed = committed
        return job


class DeviceLogits(Protocol):
    """Rows of logits that stay on a device. Each method fetches only what it returns.

    Slices and the single rows that iteration yields are of this kind too. `np.asarray` fetches
    float32 rows in full. A row's *rest* is the tokens that `top` leaves out. They may also have
    `coupled(coupling)`: rule 192's token for each row if their job had that coupling, else None.
    """

    @property
    def vocab(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: int | slice) -> "DeviceLogits": ...

    def __iter__(self) -> Iterator["DeviceLogits"]: ...

    def __array__(self) -> NDArray[np.float32]: ...

    def best(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Each row's first argmax and its softmax, which is NaN where the row is unusable."""

    def top(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Ids and values of each row's highest logits, falling: two [rows, count] arrays."""

    def rest_level(self, temperature: float) -> NDArray[np.float32]:
        """For each row, the logit at which its rest, if all equal, would weigh what it does."""

    def rest_ceiling(self) -> NDArray[np.float32]:
        """A new [rows, vocab] array that no logit of the rest exceeds."""


Logits = NDArray[np.float32] | DeviceLogits


class Scorer(Protocol):
    """A causal language model with KV for many sequences. Calls never overlap."""

    @property
    def vocab(self) -> int:
        """Width of a row of logits. Every token is below it."""

    @property
    def context(self) -> int:
        """The most positions that one sequence may hold."""

    @property
    def block_tokens(self) -> int:
        """A sequence of n positions holds ceil(n / block_tokens) blocks of KV."""

    @property
    def blocks(self) -> int:
        """How many blocks there are. The caller keeps within them."""

    def score(self, jobs: Sequence[Job]) -> Logits:
        """One pass over jobs for distinct sequences.

        Returns a C-contiguous [sum of rows, vocab] array in job order, which the caller owns,
        or the same rows as `DeviceLogits`.
        """

    def release(self, sequence: int) -> None:
        """Frees a sequence's KV, if it has any."""


@runtime_checkable
class Rounded(Protocol):
    """What an engine may also offer, so that no session moves to one that rounds differently."""

    @property
    def precision(self) -> str:
        """Names how it rounds. With the same weights, engines of one name are interchangeable.

        Engines whose names differ must also differ in `SharedKv.kv_layout`.
        """


@runtime_checkable
class Described(Protocol):
    """What an engine may also offer, for operators to read."""

    @property
    def engine(self) -> str:
        """Its name, with its version if that is not sdcp's."""

    @property
    def device(self) -> str: ...


@runtime_checkable
class Limited(Protocol):
    """What a scorer also offers if it can hold only so many sequences."""

    @property
    def max_sequences(self) -> int: ...


@runtime_checkable
class Drafts(Protocol):
    """What a scorer may also offer, so that steps of decoding follow each other on the device.

    A verifier commits its picks, so they must be the tokens that the rules give for its logits.
    """

    def score_drafting(self, jobs: Sequence[Job]) -> NDArray[np.float32]:
        """As `score`, but each row picks a token, which replaces the job's next one if it has one.

        It picks with the job's `coupling`, or else greedily. Returns [sum of rows, 2]: each token,
        and its probability, which is NaN where the row was unusable.
        """


@runtime_checkable
class Spread(Protocol):
    """What a scorer also offers if it has parts, such as other processes, that can fail."""

    @property
    def lost(self) -> Future[str]:
        """Gets the cause as soon as a part fails, even between calls, and before `EngineLost`."""

    def close(self) -> None:
        """Ends the parts, and so counts as a loss. It may overlap with other calls."""


@runtime_checkable
class SharedKv(Protocol):
    """What a scorer may also offer, so that full blocks of KV are reused and can leave the engine.

    A key is any number that the caller picks. A block counts once against `Scorer.blocks`, and is
    freed when no sequence and no key holds it. The caller never rescores a position in a block
    that a key holds or has held. Calls do not overlap with each other or with the scorer's.
    """

    @property
    def kv_layout(self) -> str:
        """Engines with the same weights and the same layout can use each other's bytes."""

    @property
    def block_bytes(self) -> int: ...

    def pin(self, key: int, sequence: int, index: int) -> None:
        """Lets a new key hold the sequence's full block number `index`."""

    def unpin(self, key: int) -> None: ...

    def attach(self, sequence: int, index: int, keys: Sequence[int]) -> None:
        """Keeps the sequence's first `index` blocks, all full, and continues it with these."""

    def read_block(self, key: int, out: memoryview) -> None: ...

    def write_block(self, key: int, data: memoryview) -> None:
        """Lets a new key hold a fresh block with what `read_block` gave."""


@runtime_checkable
class Snapshots(Protocol):
    """What `SharedKv` may also offer, so that no pass waits while blocks leave a device."""

    def snapshot_blocks(self, keys: Sequence[int]) -> Callable[[memoryview], None]:
        """Begins to copy blocks. Any thread may call the result, to have them put end to end."""
