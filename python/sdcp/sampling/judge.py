"""Step 7 of section 6.3: from a round's logits to the tokens that it emits."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sdcp._native import sampling
from sdcp.engine.base import Coupling, Logits
from sdcp.protocol.codes import Rule
from sdcp.protocol.contract import profile_of
from sdcp.protocol.messages import Contract, Sampling
from sdcp.sampling import device
from sdcp.sampling.chain import ProcessorChain


class Outcome(NamedTuple):
    """What a round emits, and how many of those tokens were accepted from the proposal."""

    accepted: int
    emitted: list[int]
    logprobs: list[bytes] | None


class Judge:
    """Applies one session's acceptance rule, round after round, on one thread at a time.

    It keeps its own copy of the output: a judged round is committed, or the session stops.
    """

    def __init__(
        self,
        session: bytes,
        contract: Contract,
        prompt: Sequence[int],
        output: Sequence[int],
        chain: ProcessorChain,
        top_logprobs: int | None = None,
    ) -> None:
        self._session = session
        self._rule = contract["rule"]
        self._greedy = self._rule == Rule.GREEDY
        self._max_new = contract["max_new"]
        self._stop = frozenset(contract["stop"])
        self._output = list(output)
        self._chain = chain
        self._top_logprobs = top_logprobs
        self._adjusts = bool(chain)
        self._is_plain = not self._adjusts and top_logprobs is None  # only the rule reads logits
        self._key = b""
        if self._rule == Rule.COUPLED:
            self._key = sampling.coupled_key(contract["sampling"]["seed"], prompt)
        self._prompt_tokens = len(prompt)

    def coupling(self, profile: Sampling) -> Coupling | None:
        """What the engine can pick with, if rule 192 applies to its logits as they are."""
        if not (self._key and self._is_plain):
            return None
        return device.coupling_of(self._key, self._prompt_tokens, profile)

    def takes_picks(self, coupling: Coupling | None) -> bool:
        """Whether what an engine picks with `coupling` is all that a self-decoded round needs."""
        return self._is_plain and (self._greedy or coupling is not None)

    def take(self, token: int) -> Outcome:
        """The outcome of a self-decoded round whose token the engine has picked."""
        self._output.append(token)
        return Outcome(0, [token], None)

    def judge(
        self,
        logits: Logits,
        round_number: int,
        proposed: list[int],
        rows: sampling.DraftRows | None,
        profile: Sampling,
    ) -> Outcome:
        """Judges a round. No row lies beyond max_new.

        Raises BadLogits, GrammarFailed or NoTokenLeft.
        """
        output = self._output
        missing = len(proposed) + 1 - len(logits)
        on_device = not isinstance(logits, np.ndarray)
        apply = self._rule_for(len(output), round_number, proposed, rows, profile, on_device)
        most = len(proposed) + 1
        if self._is_plain and not missing and not isinstance(logits, np.ndarray):
            coupling = self.coupling(profile)
            accepted, extra = device.decide(logits, self._rule, proposed, profile, coupling, apply)
        else:
            raw = np.asarray(logits)
            if missing:  # whatever is decided from these copies is cut off below
                raw = np.concatenate([raw, np.repeat(raw[-1:], missing, axis=0)])
            adjusted = raw.copy() if self._adjusts and self._top_logprobs is not None else raw
            if self._adjusts:
                most = self._chain.apply_to_round(adjusted, output, proposed)
            accepted, extra = apply(adjusted)

        emitted = [*proposed[:accepted], extra][: min(most, self._max_new - len(output))]
        if not self._stop.isdisjoint(emitted):
            emitted = emitted[: 1 + [token in self._stop for token in emitted].index(True)]
        logprobs = None
        if self._top_logprobs is not None:
            top = self._top_logprobs
            logprobs = [sampling.logprobs(raw[i], token, top) for i, token in enumerate(emitted)]
        output += emitted
        return Outcome(min(accepted, len(emitted), most - 1), emitted, logprobs)

    def _rule_for(
        self,
        index: int,
        round_number: int,
        proposed: list[int],
        rows: sampling.DraftRows | None,
        profile: Sampling,
        repeatable: bool,
    ) -> device.Apply:
        if self._greedy:
            return lambda logits: sampling.greedy_round(logits, proposed)
        cuts = profile_of(profile, self._chain.min_p_micro)
        if self._rule == Rule.COUPLED:
            return lambda logits: sampling.coupled_round(logits, proposed, cuts, self._key, index)
        if "seed" in profile:
            draws = sampling.Draws.seeded(profile["seed"], self._session, round_number)
        elif repeatable:  # fresh draws in a second run would bias the outcome
            draws = sampling.Draws.seeded(secrets.randbits(64), secrets.token_bytes(16), 0)
        else:
            draws = sampling.Draws.secure()
        return lambda logits: sampling.speculative_round(logits, rows, cuts, draws)
