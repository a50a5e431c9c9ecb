"""The hot path beside cbor2, hashlib, torch and transformers, on one thread."""

import argparse
import hashlib
import hmac
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import cbor2
import numpy as np
import torch
from numpy.typing import NDArray
from transformers import TopKLogitsWarper, TopPLogitsWarper
from transformers.generation.utils import _speculative_sampling

from bench.measure import duration, hardware, interleave, per_call_s, print_table, ratio, spread
from sdcp._native import sampling, wire
from sdcp._native.sampling import DraftRows, Draws, Profile

M = 8
SPARSE_TOP = 64
SESSION, DIGEST = bytes(range(16)), bytes(range(32))
PLAIN = Profile()


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    peer: str
    theirs: Callable[[], object]


def wire_cases() -> Iterator[Case]:
    tokens = list(range(30_000, 30_000 + M))
    head = {"session": SESSION, "epoch": 1, "round": 40}
    status = {"instance": "drafter-1", "role": 1, "load": 40, "queue": 2, "ttl_ms": 3000}
    proposal = head | {"drafter": "https://drafter.example", "base": 120, "base_digest": DIGEST}
    proposal |= {"tokens": tokens, "status": status}
    verdict = head | {"accepted": 2, "emitted": tokens[:3], "committed": 123, "digest": DIGEST}
    verdict |= {"action": 0, "m_cap": M, "low": 0, "load": 40}
    yield from codec_cases("proposal", proposal)
    yield from codec_cases("verdict", verdict)

    def chain() -> bytes:
        digest = DIGEST
        for token in tokens:
            digest = hashlib.sha256(digest + token.to_bytes(4)).digest()
        return digest

    def uniform() -> float:
        text = b"SDCP-VERIFY-1\0" + SESSION + (40).to_bytes(4) + (1).to_bytes(4) + b"\0"
        return (int.from_bytes(hmac.digest((42).to_bytes(8), text, "sha256")[:8]) >> 11) / 2**53

    yield Case(f"chain, {M} tokens", lambda: wire.chain_extend(DIGEST, tokens), "hashlib", chain)
    yield Case("seeded draw", lambda: Draws.seeded(42, SESSION, 40).uniform(1, 0), "hmac", uniform)


def codec_cases(kind: str, message: object) -> Iterator[Case]:
    data = wire.encode(message)
    yield Case(
        f"encode a {kind}",
        lambda: wire.encode(message),
        "cbor2",
        lambda: cbor2.dumps(message, canonical=True),
    )
    yield Case(
        f"decode a {kind}", lambda: wire.decode(kind, data), "cbor2", lambda: cbor2.loads(data)
    )


def zipf_logits(rng: np.random.Generator, rows: int, vocab: int) -> NDArray[np.float32]:
    """About 2.5 nats a row, with the likely tokens scattered over the vocabulary."""
    falling = (-1.6 * np.log(np.arange(1, vocab + 1))).astype(np.float32)
    return np.stack([rng.permutation(falling) for _ in range(rows)])


def row_cases(logits: NDArray[np.float32]) -> Iterator[Case]:
    scores, row, indices = torch.from_numpy(logits)[None], np.empty_like(logits), itertools.count()
    top_k, top_p = TopKLogitsWarper(50), TopPLogitsWarper(0.9)

    def draw(scores: torch.Tensor) -> torch.Tensor:
        return torch.multinomial(scores.softmax(-1), 1)

    def own(profile: Profile) -> Callable[[], object]:
        return lambda: sampling.speculative_round(logits[None], None, profile, Draws.secure())

    yield Case("argmax", lambda: sampling.greedy_round(logits[None], []), "torch", scores.argmax)
    yield Case("sample", own(PLAIN), "torch", lambda: draw(scores))
    yield Case(
        "sample, top-k 50",
        own(Profile(top_k=50)),
        "transformers",
        lambda: draw(top_k(None, scores)),
    )
    yield Case(
        "sample, top-p 0.9",
        own(Profile(top_p_milli=900)),
        "transformers",
        lambda: draw(top_p(None, scores)),
    )
    drafts: dict[str, Callable[[], object]] = {
        "dense row": lambda: sampling.draft_dense(logits, PLAIN, 0.5, row),
        "sparse row": lambda: sampling.draft_sparse(logits, PLAIN, 0.5, SPARSE_TOP),
        "rule 192": lambda: sampling.draft_coupled(logits, PLAIN, DIGEST, next(indices)),
    }
    for name, draft in drafts.items():
        yield Case(f"draft a token, {name}", draft, "torch", lambda: draw(scores))


def round_cases(target: NDArray[np.float32], acceptance: float, folder: Path) -> Iterator[Case]:
    """Each proposed token is the likeliest, with q set so that p / q is `acceptance`."""
    vocab, tokens = target.shape[1], target[:M].argmax(1).tolist()
    p = torch.from_numpy(target[:M]).double().softmax(-1).numpy()
    wanted = p.max(1, keepdims=True) / acceptance * (0.999 if acceptance == 1 else 1)

    def with_wanted_mass(rows: NDArray[np.float64]) -> NDArray[np.float32]:
        rest = np.where(p == p.max(1, keepdims=True), 0, rows)
        scaled = rest * (1 - wanted) / rest.sum(1, keepdims=True)
        return np.asarray(np.where(p == p.max(1, keepdims=True), wanted, scaled), dtype=np.float32)

    dense, path = with_wanted_mass(p), folder / f"rows-{acceptance}"
    dense.tofile(path)
    cut = with_wanted_mass(np.where(p >= np.sort(p)[:, -SPARSE_TOP, None], p, 0))
    sparse = b"".join(sampling.draft_sparse(q, PLAIN, 0, SPARSE_TOP)[2] for q in _log(cut))
    peer_inputs = torch.tensor([tokens]), torch.from_numpy(_log(dense))[None], M
    scores = torch.from_numpy(target)[None]

    def theirs() -> int:
        return int(_speculative_sampling(*peer_inputs, scores)[1])

    def mapped() -> int:
        rows = DraftRows.mapped(str(path), tokens, vocab)
        return sampling.speculative_round(target, rows, PLAIN, Draws.secure())[0]

    def inline() -> int:
        rows = DraftRows.sparse(sparse, tokens, vocab)
        return sampling.speculative_round(target, rows, PLAIN, Draws.secure())[0]

    expected = sum(acceptance**i for i in range(1, M + 1))
    for call in (theirs, mapped, inline):
        if abs(np.mean([call() for _ in range(200)]) - expected) > 0.75:
            raise RuntimeError(f"{call.__name__} does not accept {expected:.2f} tokens a round")
    label = "all accepted" if acceptance == 1 else f"acceptance {acceptance}"
    yield Case(f"rule 2, mapped rows, {label}", mapped, "transformers", theirs)
    yield Case(f"rule 2, top-{SPARSE_TOP} rows, {label}", inline, "transformers", theirs)
    if acceptance == 1:
        own = [sampling.draft_coupled(target[i], PLAIN, DIGEST, i)[0] for i in range(M)]
        yield Case(
            f"rule 192, {label}",
            lambda: sampling.coupled_round(target, own, PLAIN, DIGEST, 0),
            "transformers",
            theirs,
        )


def _log(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    logs = np.full_like(rows, -np.inf)
    np.log(rows, out=logs, where=rows > 0)
    return logs


def measure(case: Case, runs: int) -> list[object]:
    contenders = {"ours": per_call_s(case.ours, 0.03), "theirs": per_call_s(case.theirs, 0.03)}
    samples = interleave(contenders, runs)
    ours, theirs = (duration(spread(samples[name]).median) for name in contenders)
    speed_up = ratio(samples["theirs"], samples["ours"])
    return [case.name, ours, case.peer, theirs, f"{speed_up:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--runs", type=int, default=9)
    args = parser.parse_args()
    if args.vocab < SPARSE_TOP or args.runs < 1:
        parser.error(f"--vocab must be at least {SPARSE_TOP}, and --runs at least 1")
    torch.set_num_threads(1)
    target = zipf_logits(np.random.default_rng(0), M + 1, args.vocab)
    print(f"{hardware()}; V = {args.vocab:,}, M = {M}, medians of {args.runs} pairs\n")
    # The cache daemon keeps rows in shared memory.
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
    with tempfile.TemporaryDirectory(dir=memory) as folder:
        rounds = (round_cases(target, acceptance, Path(folder)) for acceptance in (1, 0.665))
        cases = itertools.chain(wire_cases(), row_cases(target[0]), *rounds)
        rows = [measure(case, args.runs) for case in cases]
    print_table(["operation", "sdcp", "peer", "peer's time", "speed-up (range)"], rows)


if __name__ == "__main__":
    main()
