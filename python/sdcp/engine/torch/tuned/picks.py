"""Rules 1 and 192 on the device: the token that each puts after a row of logits.

This follows `coupled.rs` and `profile.rs` of the Rust core. Only the sums for top-p round in
another way, by about 1e-7.
"""

# Triton has no lists, so its tuples grow.
# mypy: disable-error-code="assignment, misc"

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sdcp.engine.base import Coupling
from sdcp.engine.torch.compute import upload
from sdcp.engine.torch.tuned.launch import launch, wait

SCAN_TOKENS = 8192
NOISE_TOKENS = 2048
# The leading bits of a float32 in which two values of each dtype can differ.
_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}
_RULE = tl.constexpr(12)  # words: 8 of the key, the output's index, temperature, top-k and top-p
_PICK = tl.constexpr(8)  # the 4 that `pick` returns; the peak, floor, last tied id and weight
_LOW = tl.constexpr(float("-inf"))


def pick(logits: Tensor, rules: Sequence[tuple[Coupling, int] | None]) -> Tensor:
    """For each row its first argmax, that one's softmax, its rule's token and that one's chance.

    A rule is None for rule 1, or a coupling with the position of the token to come. The softmax is
    NaN where a row is unusable. All are float32, which holds ids below 2**24.
    """
    (rows, vocab), words = logits.shape, None
    picks = logits.new_empty(rows, _PICK.value, dtype=torch.float32)
    if any(rules):
        packed = b"".join(_words(*rule) if rule else bytes(4 * _RULE.value) for rule in rules)
        words = upload(np.frombuffer(packed, np.int32), logits.device)
    bits = _BITS[logits.dtype]
    launch(_scan, (rows,), logits, words, picks, vocab, bits, SCAN_TOKENS, num_warps=32)
    if words is not None:
        chunks = triton.cdiv(vocab, NOISE_TOKENS)
        leaders = logits.new_empty(rows, chunks, 2, dtype=torch.float64)
        tensors = logits, words, picks, leaders, vocab
        launch(_add_noise, (rows, chunks), *tensors, NOISE_TOKENS, num_warps=8)
        launch(_choose, (rows,), *tensors, chunks, triton.next_power_of_2(chunks))
    return picks[:, :4]


def _words(coupling: Coupling, position: int) -> bytes:
    key, prompt_tokens, temperature_milli, top_k, top_p_milli = coupling
    numbers = position - prompt_tokens, temperature_milli, top_k, top_p_milli
    return key + np.array(numbers, "<i4").tobytes()


@triton.jit
def _weigh(
    row: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The weight of the logits from `floor` up, or with a `scale` of None their number."""
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        at = first + tl.arange(0, BLOCK)
        x = tl.load(row + at, at < VOCAB, _LOW).to(tl.float32)
        total += tl.where(x < floor, 0.0, 1.0 if scale is None else tl.exp2((x - peak) * scale))
    return tl.sum(total.to(tl.float64))


@triton.jit
def _ranked(rank: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The float of this rank among those of so many bits. The lowest and highest are NaNs."""
    bits = tl.where(rank >> (BITS - 1) == 1, rank ^ (1 << (BITS - 1)), ~rank)
    return (bits << (32 - BITS)).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _bisect(
    row: tl.tensor,
    needed: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The highest floor that keeps the `needed` weight, and the weight of what lies above it."""
    rank, above = tl.zeros((), tl.int64), tl.zeros((), tl.float64)
    for bit in range(BITS):
        trial = rank + (tl.full((), 1 << (BITS - 1), tl.int64) >> bit)
        weight = _weigh(row, _ranked(trial, BITS), peak, scale, VOCAB, BLOCK)
        rank = tl.where(weight >= needed, trial, rank)
        above = tl.where(weight >= needed, above, weight)
    return _ranked(rank, BITS), above


@triton.jit
def _scan(
    logits: tl.tensor,
    words: tl.tensor,
    picks: tl.tensor,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For a row: rule 1's token, and which tokens its profile keeps."""
    wait(OVERLAP)
    row, own = logits + tl.program_id(0).to(tl.int64) * VOCAB, picks + tl.program_id(0) * _PICK
    peaks, ids = tl.full((BLOCK,), _LOW, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCAB, BLOCK):
        at = first + tl.arange(0, BLOCK)
        x = tl.load(row + at, at < VOCAB, _LOW).to(tl.float32)
        ids, peaks = tl.where(x > peaks, at, ids), tl.where(x > peaks, x, peaks)
    peak = tl.max(peaks)
    best = tl.min(tl.where(peaks == peak, ids, VOCAB))
    softmax = 1 / _weigh(row, _LOW, peak, 1.4426950408889634, VOCAB, BLOCK)
    tl.store(own + tl.arange(0, 4), tl.where(tl.arange(0, 4) % 2 == 0, best, softmax))
    if words is not None:
        rule = words + tl.program_id(0) * _RULE
        if tl.load(rule + 9) > 0:
            top_k, top_p = tl.load(rule + 10), tl.load(rule + 11)
            scale = (1442.6950408889634 / tl.load(rule + 9).to(tl.float64)).to(tl.float32)
            floor, ties = tl.full((), _LOW, tl.float32), tl.full((), VOCAB, tl.float64)
            if (top_k > 0) & (top_k < VOCAB):
                floor, higher = _bisect(row, top_k, peak, None, VOCAB, BITS, BLOCK)
                ties = top_k - higher
                surplus = _weigh(row, floor, peak, None, VOCAB, BLOCK) - top_k
                weight = _weigh(row, floor, peak, scale, VOCAB, BLOCK)
                weight -= surplus * tl.exp2((floor - peak) * scale)
            else:
                weight = _weigh(row, floor, peak, scale, VOCAB, BLOCK)
            if top_p < 1000:
                needed = weight * top_p / 1000
                floor, above = _bisect(row, needed, peak, scale, VOCAB, BITS, BLOCK)
                each = tl.exp2((floor - peak) * scale)
                ties = tl.maximum(tl.ceil((needed - above) / each), 1.0)
                weight = above + ties * each
            last, left = tl.zeros((), tl.int32), tl.minimum(ties, VOCAB).to(tl.int32)
            for first in range(0, VOCAB, BLOCK):  # of those at the floor, the lowest ids are kept
                at = first + tl.arange(0, BLOCK)
                tied = (tl.load(row + at, at < VOCAB, _LOW).to(tl.float32) == floor).to(tl.int32)
                found = tl.sum(tied)
                if found > 0:
                    kept = (tied == 1) & (tl.cumsum(tied) <= left)
                    last, left = tl.maximum(last, tl.max(tl.where(kept, at, 0))), left - found
            tl.store(own + 4, peak)
            tl.store(own + 5, floor)
            tl.store(own + 6, last)
            tl.store(own + 7, weight)


@triton.jit
def _mix(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, ...]:
    """ChaCha's quarter round."""
    for turn in tl.static_range(2):
        a += b
        d = ((d ^ a) << (16 - 8 * turn)) | ((d ^ a) >> (16 + 8 * turn))
        c += d
        b = ((b ^ c) << (12 - 5 * turn)) | ((b ^ c) >> (20 + 5 * turn))
    return a, b, c, d


@triton.jit
def _big_endian(x: tl.tensor) -> tl.tensor:
    return (x << 24) | ((x & 0xFF00) << 8) | ((x >> 8) & 0xFF00) | (x >> 24)


@triton.jit
def _keystream(rule: tl.tensor, stream: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, ...]:
    """Blocks of ChaCha20 as 8 words of 64 bits. Here it is rule 192's noise, and hides nothing."""
    zero = tl.zeros(block.shape, tl.uint32)
    start = (zero + 0x61707865, zero + 0x3320646E, zero + 0x79622D32, zero + 0x6B206574)
    for i in tl.static_range(8):
        start += (zero + tl.load(rule + i).to(tl.uint32, bitcast=True),)
    index = _big_endian(zero + tl.load(rule + 8).to(tl.uint32))
    start += (block.to(tl.uint32), _big_endian(zero + stream.to(tl.uint32)), zero, index)
    a0, a1, a2, a3, b0, b1, b2, b3, c0, c1, c2, c3, d0, d1, d2, d3 = start
    for _ in range(10):
        a0, b0, c0, d0 = _mix(a0, b0, c0, d0)
        a1, b1, c1, d1 = _mix(a1, b1, c1, d1)
        a2, b2, c2, d2 = _mix(a2, b2, c2, d2)
        a3, b3, c3, d3 = _mix(a3, b3, c3, d3)
        a0, b1, c2, d3 = _mix(a0, b1, c2, d3)
        a1, b2, c3, d0 = _mix(a1, b2, c3, d0)
        a2, b3, c0, d1 = _mix(a2, b3, c0, d1)
        a3, b0, c1, d2 = _mix(a3, b0, c1, d2)
    end = a0, a1, a2, a3, b0, b1, b2, b3, c0, c1, c2, c3, d0, d1, d2, d3
    words = ()
    for i in tl.static_range(8):
        low, high = end[2 * i] + start[2 * i], end[2 * i + 1] + start[2 * i + 1]
        words += (high.to(tl.uint64) << 32 | low.to(tl.uint64),)
    return words


@triton.jit
def _exponential(word: tl.tensor) -> tl.tensor:
    return -tl.log(((word >> 12).to(tl.float64) + 0.5) / 4503599627370496)


@triton.jit
def _add_noise(
    logits: tl.tensor,
    words: tl.tensor,
    picks: tl.tensor,
    leaders: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For a chunk of a row: the best score under rule 192, and the lowest id that has it."""
    wait(OVERLAP)
    number, chunk = tl.program_id(0), tl.program_id(1)
    row, rule, own = (
        logits + number.to(tl.int64) * VOCAB,
        words + number * _RULE,
        picks + number * _PICK,
    )
    block = chunk * (BLOCK // 8) + tl.arange(0, BLOCK // 8)  # each gives the noise of 8 tokens
    scores, ids = tl.full(block.shape, _LOW, tl.float64), tl.zeros(block.shape, tl.int32)
    at = chunk * BLOCK + tl.arange(0, BLOCK)
    highest = tl.max(tl.load(row + at, at < VOCAB, _LOW).to(tl.float32))
    peak, floor, last = tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
    if (tl.load(rule + 9) > 0) & (highest >= floor):
        group = block // 32
        heads, noise = (
            _keystream(rule, 0 * group, group // 8),
            _keystream(rule, group + 1, block % 32),
        )
        head = heads[0]
        for i in tl.static_range(1, 8):
            head = tl.where(group % 8 == i, heads[i], head)
        least, leader = _exponential(head) / 256, group * 256 + (head & 255).to(tl.int32)
        inverse_temperature = 1000 / tl.load(rule + 9).to(tl.float64)
        for i in tl.static_range(8):
            token = 8 * block + i
            x = tl.load(row + token, token < VOCAB, _LOW).to(tl.float32)
            drawn = least + tl.where(token == leader, 0.0, _exponential(noise[i]))
            score = (x.to(tl.float64) - peak.to(tl.float64)) * inverse_temperature - tl.log(drawn)
            better = ((x > floor) | ((x == floor) & (token <= last))) & (score > scores)
            scores, ids = tl.where(better, score, scores), tl.where(better, token, ids)
    leader_at = leaders + 2 * (number * tl.num_programs(1) + chunk)
    tl.store(leader_at, tl.max(scores))
    tl.store(leader_at + 1, tl.min(tl.where(scores == tl.max(scores), ids, VOCAB)))


@triton.jit
def _choose(
    logits: tl.tensor,
    words: tl.tensor,
    picks: tl.tensor,
    leaders: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For a row under rule 192: the best of its chunks' tokens, and that one's chance."""
    wait(OVERLAP)
    number, chunk = tl.program_id(0), tl.arange(0, BLOCK)
    own, temperature_milli = picks + number * _PICK, tl.load(words + number * _RULE + 9)
    if temperature_milli > 0:
        at = leaders + 2 * (number * CHUNKS + chunk)
        scores, ids = tl.load(at, chunk < CHUNKS, _LOW), tl.load(at + 1, chunk < CHUNKS, 0.0)
        token = tl.min(tl.where(scores == tl.max(scores), ids, VOCAB - 1)).to(tl.int32)
        x = tl.load(logits + number.to(tl.int64) * VOCAB + token).to(tl.float32)
        chance = tl.exp((x - tl.load(own + 4)) * 1000 / temperature_milli) / tl.load(own + 7)
        tl.store(own + 2, token)
        tl.store(own + 3, chance)
