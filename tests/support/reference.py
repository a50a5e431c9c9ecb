"""The rules of docs/protocol.md in binary64 numpy: slow, and sharing nothing with the Rust core."""

import hashlib
import hmac
import struct

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms


def distribution(logits, temperature_milli=1000, top_k=0, top_p_milli=1000):
    logits = np.asarray(logits, np.float64)
    kept = np.argsort(-logits, kind="stable")
    weights = np.exp((logits - logits.max()) * 1000 / max(temperature_milli, 1))
    if temperature_milli == 0:
        kept = kept[:1]
    if top_k:
        kept = kept[: min(top_k, len(kept))]
    if top_p_milli < 1000:
        running = np.cumsum(weights[kept])
        kept = kept[: np.argmax(running * 1000 >= running[-1] * top_p_milli) + 1]
    result = np.zeros_like(weights)
    result[kept] = weights[kept] / weights[kept].sum()
    return result


def uniform(seed, session, round_, position, purpose):
    text = b"SDCP-VERIFY-1\0" + session + struct.pack(">IIB", round_, position, purpose)
    mac = hmac.digest(seed.to_bytes(8), text, "sha256")
    return (int.from_bytes(mac[:8]) >> 11) / 2**53


def pick(masses, u):
    running = np.cumsum(masses, dtype=np.float64)
    return int(np.argmax(running > u * running[-1]))


def residual(p, q):
    return np.maximum(p - q, 0)


def speculative_round(target_probs, draft_rows, tokens, draw):
    """`draw(position, purpose)` gives the uniforms."""
    for accepted, (token, row) in enumerate(zip(tokens, draft_rows, strict=True)):
        p, q = target_probs[accepted], row.astype(np.float64) / row.sum(dtype=np.float64)
        if draw(accepted + 1, 0) >= p[token] / q[token]:
            rest = residual(p, q)
            return accepted, pick(rest if rest.any() else p, draw(accepted + 1, 1))
    return len(tokens), pick(target_probs[len(tokens)], draw(len(tokens) + 1, 1))


def coupled_key(seed, prompt):
    prompt_hash = hashlib.sha256(struct.pack(f">{len(prompt) + 1}I", len(prompt), *prompt))
    return hmac.digest(seed.to_bytes(8), b"SDCP-COUPLED-1\0" + prompt_hash.digest(), "sha256")


def noise_words(key, index, stream, count):
    counter_and_nonce = struct.pack(">IIQ", 0, stream, index)
    cipher = Cipher(algorithms.ChaCha20(key, counter_and_nonce), None).encryptor()
    return np.frombuffer(cipher.update(bytes(8 * count)), "<u8")


def _exponential(words):
    return -np.log(((words >> 12) + 0.5) / 2**52)


def gumbel_noise(key, index, vocab):
    groups = []
    for group, head in enumerate(noise_words(key, index, 0, -(-vocab // 256))):
        above = _exponential(noise_words(key, index, group + 1, 256))
        above[head % 256] = 0
        groups.append(_exponential(head) / 256 + above)
    return -np.log(np.concatenate(groups)[:vocab])


def coupled_token(probs, key, index):
    with np.errstate(divide="ignore"):
        return int(np.argmax(np.log(probs) + gumbel_noise(key, index, len(probs))))


def sparse_row(row):
    ids = np.flatnonzero(row)
    return (
        struct.pack("<I", len(ids)) + ids.astype("<u4").tobytes() + row[ids].astype("<f4").tobytes()
    )


def dense_row(sparse, vocab):
    count = int.from_bytes(sparse[:4], "little")
    row = np.zeros(vocab, np.float32)
    row[np.frombuffer(sparse, "<u4", count, 4)] = np.frombuffer(sparse, "<f4", -1, 4 + 4 * count)
    return row
