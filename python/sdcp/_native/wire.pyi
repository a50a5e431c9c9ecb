"""Deterministic CBOR, strict message decoding and the digests of sections 4.1 and 4.2."""

from collections.abc import Sequence
from typing import Any

__all__ = [
    "ContractError",
    "DecodeError",
    "chain_extend",
    "chain_start",
    "contract_digest",
    "decode",
    "decode_sequence",
    "encode",
]

class DecodeError(ValueError):
    """The bytes are not the message asked for. The text names the member and the cause."""

class ContractError(DecodeError):
    """The message is sound, but the contract inside it is not."""

def encode(value: object) -> bytes:
    """Core deterministic CBOR of dicts with text keys, lists, tuples, ints, bools, str, bytes."""

def decode(kind: str, data: bytes) -> Any:
    """One message, checked against the rule `kind` of proto/sdcp.cddl. Unknown keys are dropped."""

def decode_sequence(kind: str, data: bytes) -> list[Any]:
    """Each message of a CBOR sequence, checked as by `decode`."""

def contract_digest(contract: object) -> bytes: ...
def chain_start(contract_digest: bytes, prompt: Sequence[int]) -> bytes:
    """The digest of a session with no output yet, d[0]."""

def chain_extend(digest: bytes, tokens: Sequence[int]) -> bytes:
    """The digest after these further tokens: d[n + len(tokens)], given d[n]."""
