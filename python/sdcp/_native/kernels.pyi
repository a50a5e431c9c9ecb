"""CPU kernels. Calls release the GIL and take turns on one process-wide pool of threads.

Weights are stored as "float32", "float16", "bfloat16" or one of GGUF's quantised types, such as
"Q4_K". Floats are packed as a `dtype`: one of those three, "int8", or "stored" to leave each as it
is. Quantised blocks always keep their values.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Final, final

import numpy as np
from numpy.typing import NDArray

from sdcp.engine.llama.config import LlamaConfig
from sdcp.engine.llama.weights import Weights

BLOCK_TOKENS: Final[int]

def instruction_sets() -> list[str]:
    """The instruction sets that this CPU can run, fastest first."""

@final
class Cpu:
    """The threads and instruction set to compute with: by default all cores, and the fastest."""

    def __new__(cls, threads: int = 0, instruction_set: str | None = None) -> Cpu: ...
    @property
    def threads(self) -> int: ...
    @property
    def instruction_set(self) -> str: ...

@final
class Matrix:
    """The weights of a linear layer, packed as `dtype`."""

    @staticmethod
    def read(
        cpu: Cpu, parts: Sequence[tuple[Path, int, str, int, int]], inputs: int, dtype: str
    ) -> Matrix:
        """Stacks row-major parts: file, byte offset, stored type, rows and `Stored.paired_head`."""
    @staticmethod
    def pack(cpu: Cpu, rows: NDArray[np.uint8], stored: str, dtype: str) -> Matrix:
        """Packs floats from memory. `rows` holds the bytes of each output's weights."""
    def apply(self, cpu: Cpu, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """`rows @ weights.T`."""
    def look_up(self, outputs: Sequence[int]) -> NDArray[np.float32]:
        """`weights[outputs]`."""

@final
class Kv:
    """Blocks of keys and values. Memory is committed as blocks are first written."""

    def read_block(self, block: int, out: NDArray[np.uint8]) -> None: ...
    def write_block(self, block: int, data: NDArray[np.uint8]) -> None: ...

@final
class Llama:
    """A loaded Llama-family model."""

    def __new__(
        cls, config: LlamaConfig, weights: Weights[Matrix, NDArray[np.float32]], half_kv: bool
    ) -> Llama: ...
    @property
    def block_bytes(self) -> int: ...
    def new_kv(self, blocks: int) -> Kv: ...
    def score(
        self, cpu: Cpu, kv: Kv, jobs: Sequence[tuple[Sequence[int], int, Sequence[int], int]]
    ) -> NDArray[np.float32]:
        """One forward pass. A job is its blocks, first position, tokens and wanted rows."""
