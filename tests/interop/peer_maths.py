"""The digests and both acceptance rules, from the draft, in binary64."""

import hashlib
import hmac
import itertools
import math
import struct

import cbor2


def chain(contract, prompt, output):
    terms = hashlib.sha256(b"SDCP-CONTRACT-1\0" + cbor2.dumps(contract, canonical=True)).digest()
    words = struct.pack(f">{len(prompt) + 1}I", len(prompt), *prompt)
    digest = hashlib.sha256(b"SDCP-PREFIX-1\0" + terms + words).digest()
    for token in output:
        digest = hashlib.sha256(digest + struct.pack(">I", token)).digest()
    return digest


def seeded_value(seed, session, round_number, position, purpose):
    label = b"SDCP-VERIFY-1\0" + session + struct.pack(">IIB", round_number, position, purpose)
    first = hmac.digest(struct.pack(">Q", seed), label, "sha256")[:8]
    return (int.from_bytes(first) >> 11) / 2**53


def pack_rows(rows):
    return b"".join(struct.pack(f"<{len(row)}f", *row) for row in rows)


def unpack_rows(data, count):
    return list(struct.iter_unpack(f"<{len(data) // 4 // count}f", data))


def normalised(weights):
    total = math.fsum(weights)
    return [weight / total for weight in weights]


class Judge:
    """Decides one round. `margin` is how close any comparison came to going the other way."""

    def __init__(self, sampling):
        self.sampling = sampling
        self.margin = math.inf

    def _near(self, a, b):
        self.margin = min(self.margin, abs(a - b))

    def distribution(self, logits):
        temperature = self.sampling.get("temperature_milli", 1000) / 1000
        ranked = sorted(range(len(logits)), key=lambda token: (-logits[token], token))
        keep = 1 if temperature == 0 else self.sampling.get("top_k") or len(ranked)
        best = logits[ranked[0]]
        mass = normalised(
            [math.exp((logits[t] - best) / (temperature or 1)) for t in ranked[:keep]]
        )
        if (top_p := self.sampling.get("top_p_milli", 1000) / 1000) < 1:
            sums = list(itertools.accumulate(mass))
            keep = 1 + sum(total < top_p for total in sums[:-1])
            self._near(min(sums, key=lambda total: abs(total - top_p)), top_p)
            mass = normalised(mass[:keep])
        if keep < len(ranked):
            self._near(logits[ranked[keep - 1]], logits[ranked[keep]])
        kept = dict(zip(ranked, mass, strict=False))
        return [kept.get(token, 0.0) for token in range(len(logits))]

    def pick(self, weights, uniform):
        for token, total in enumerate(itertools.accumulate(normalised(weights))):
            self._near(total, uniform)
            if total > uniform:
                return token
        return max(token for token, weight in enumerate(weights) if weight)

    def greedy(self, logits, tokens):
        for accepted, row in enumerate(logits):
            best = self.distribution(row).index(1.0)
            if tokens[accepted : accepted + 1] != [best]:
                return accepted, best
        raise ValueError("there must be one more row than tokens")

    def speculative(self, logits, tokens, rows, session, round_number):
        def value(index, purpose):
            return seeded_value(self.sampling["seed"], session, round_number, index + 1, purpose)

        for index, token in enumerate(tokens):
            p, q = self.distribution(logits[index]), normalised(rows[index])
            self._near(value(index, 0), p[token] / q[token])
            if value(index, 0) >= min(1, p[token] / q[token]):
                residual = [max(0.0, a - b) for a, b in zip(p, q, strict=True)]
                return index, self.pick(residual, value(index, 1))
        return len(tokens), self.pick(self.distribution(logits[-1]), value(len(tokens), 1))


def predict(target, contract, prompt, output, proposal, rows):
    """The members of the verdict that the draft determines, and the margin of the prediction."""
    tokens = proposal["tokens"]
    logits = target([*prompt, *output, *tokens])[-len(tokens) - 1 :]
    if contract["rule"] == 1:
        judge = Judge({"temperature_milli": 0})
        accepted, additional = judge.greedy(logits, tokens)
    else:
        judge = Judge(contract["sampling"])
        where = proposal["session"], proposal["round"]
        accepted, additional = judge.speculative(logits, tokens, rows, *where)
    emitted = []
    for token in [*tokens[:accepted], additional][: contract["max_new"] - len(output)]:
        emitted.append(token)
        if token in contract["stop"]:
            break
    verdict = {key: proposal[key] for key in ("session", "epoch", "round")} | {
        "accepted": min(accepted, len(emitted)),
        "emitted": emitted,
        "committed": len(output) + len(emitted),
        "digest": chain(contract, prompt, output + emitted),
    }
    return verdict, judge.margin
