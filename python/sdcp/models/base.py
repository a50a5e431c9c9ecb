"""The interface of a model format's reader, and the values that it returns."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
QUANTISED = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")


class Stored(NamedTuple):
    """Where a tensor's bytes lie, so that an engine can read them straight into its own layout.

    Transformers rotates row i of a head with row i + half. If the file has made each such pair
    neighbours instead, `paired_head` is the head size.
    """

    file: Path
    offset: int
    dtype: str  # a value of FLOATS, or else the file's own name for it, such as Q4_K
    shape: tuple[int, ...]  # outputs first
    paired_head: int = 0

    def floats(self) -> NDArray[np.float32]:
        """Reads a tensor of a float type, with its rows in the order of transformers."""
        count = math.prod(self.shape)
        if self.dtype == "bfloat16":
            halves = np.fromfile(self.file, np.uint16, count, offset=self.offset)
            values = (halves.astype(np.uint32) << 16).view(np.float32)
        else:
            stored = np.fromfile(self.file, self.dtype, count, offset=self.offset)
            values = stored.astype(np.float32, copy=False)
        if self.paired_head:
            values = values.reshape(-1, self.paired_head // 2, 2, *self.shape[1:]).swapaxes(1, 2)
        return values.reshape(self.shape)


class TokenizerParts(NamedTuple):
    """What a `Tokenizer` is made of. Its functions may be called from several threads."""

    pieces: Mapping[int, str]  # each token as tokenizer.json would write it; ids may have gaps
    special: Set[int]  # the tokens that are not text
    added: Set[int]  # the tokens that are found in a text before the rest is merged
    stop_tokens: Set[int]
    templates: Mapping[str, str]  # chat templates by name
    named: Mapping[str, str]  # what templates call `eos_token` and the like
    encode: Callable[[str, bool], list[int]]  # text, and whether to add BOS and the like
    # Takes the runs of a text, the added tokens between them, and those not to look for in a run.
    encode_runs: Callable[[Sequence[str], Sequence[int], frozenset[int]], list[list[int]]]
    spell: Callable[[int, bool], bytes]  # a token of text, and whether it is a text's first
    digested: Mapping[int, str] | None = None  # the pieces of the digest, if they are others
    roles: Mapping[str, int] | None = None  # the tokens that a GGUF file names, such as `fim_pre`


class Reader(Protocol):
    """Reads one format. Each part is read when first asked for, and a bad one raises ModelError."""

    def check(self, weights: bool) -> None:
        """Raises unless the configuration, and with `weights` every file of them, is whole."""

    def check_builtin(self, weights: bool) -> None:
        """Raises unless `config`, and with `weights` also `tensors`, can be read."""

    @property
    def metadata(self) -> dict[str, Any]:
        """At least the vocabulary's size and the context length of `config`, for any engine."""

    @property
    def config(self) -> dict[str, Any]: ...

    @property
    def config_sha256(self) -> str: ...

    @property
    def weight_files(self) -> list[Path]: ...

    @property
    def tensors(self) -> dict[str, Stored]: ...

    @property
    def has_tokenizer(self) -> bool: ...

    def tokenizer_parts(self) -> TokenizerParts: ...
