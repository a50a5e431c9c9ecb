"""What the checker knows of a session, and the draft's messages about it. No I/O."""

import hmac
import secrets
import struct
from collections.abc import Iterable
from typing import Any

from sdcp._native import wire
from sdcp.conformance.exchange import Message
from sdcp.conformance.subject import Subject
from sdcp.protocol.codes import Action, Rule
from sdcp.protocol.refs import session_url

NEVER = 1000  # as `low_rounds`: more than any check plays


class SessionRecord:
    """The checker's own record of a session: its contract, epoch, round and committed tokens."""

    def __init__(self, subject: Subject, **terms: Any) -> None:
        # In base64url this starts with both of the characters that plain base64 lacks.
        self.id = b"\xfb\xff" + secrets.token_bytes(14)
        self.epoch = 1
        self.round = 0
        self.prompt = list(subject.prompt)
        self.tokens: list[int] = []
        self.folder = session_url(subject.caches[0], self.id)
        # Not in the order of the deterministic encoding, so the subject has to sort (4.1).
        self.contract: Message = {
            "target": subject.target,
            "tokenizer": subject.tokenizer,
            "rule": Rule.GREEDY,
            "m_max": 8,
            "max_new": 160,
            "stop": [],
            "low_rounds": NEVER,
            "fallback": [Action.FAIL],
        } | terms

    def digest_after(self, more: Iterable[int] = ()) -> bytes:
        start = wire.chain_start(wire.contract_digest(self.contract), self.prompt)
        return wire.chain_extend(start, [*self.tokens, *more])

    def state(self) -> Message:
        return {
            "session": self.id,
            "epoch": self.epoch,
            "round": self.round,
            "committed": len(self.tokens),
            "digest": self.digest_after(),
        }

    def assignment(self, verifier: str, drafter: str) -> Message:
        return self.state() | {
            "contract": self.contract,
            "verifier": verifier,
            "drafter": drafter,
            "prompt": self.prompt,
            "m_init": self.contract["m_max"],
        }

    def advance(self, emitted: list[int]) -> None:
        self.round += 1
        self.tokens += emitted

    def fresh_ref(self, stem: str) -> str:
        return f"{self.folder}/{stem}-{secrets.token_hex(6)}"

    def seeded_value(self, round_number: int, position: int, purpose: int) -> float:
        """The verifier's random value of section 6.4."""
        key = struct.pack(">Q", self.contract["sampling"]["seed"])
        label = b"SDCP-VERIFY-1\0" + self.id + struct.pack(">IIB", round_number, position, purpose)
        return (int.from_bytes(hmac.digest(key, label, "sha256")[:8]) >> 11) / 2**53


def other_than(token: int) -> int:
    return token - 1 if token else 1


def flipped(digest: bytes) -> bytes:
    return digest[:-1] + bytes([digest[-1] ^ 1])
