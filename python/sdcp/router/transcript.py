"""A session's output as the router has received it (section 6.7). No I/O."""

from collections.abc import Sequence

from sdcp._native import wire
from sdcp.protocol.codes import Action
from sdcp.protocol.contract import is_complete
from sdcp.protocol.log import History
from sdcp.protocol.messages import Contract, Output, PromptScores
from sdcp.router.request import Chunk, FinishReason


class BadOutput(Exception):
    """The verifier's output contradicts the contract or what it sent before."""


class Transcript:
    """The committed tokens, checked against the contract and the digest chain as they come.

    The output's end takes effect only once each of the prompt's tokens `to_score` has its score.
    """

    def __init__(
        self,
        contract: Contract,
        start_digest: bytes,
        with_logprobs: bool,
        to_score: Sequence[int] = (),
    ) -> None:
        self._contract = contract
        self._origins: bytearray | None = bytearray()
        self._logprobs: list[bytes] | None = [] if with_logprobs else None
        self.tokens: list[int] = []
        self.digest = start_digest
        self.epoch = 1
        self.finish: FinishReason | None = None
        self.failure: str | None = None
        self.prompt_logprobs: list[bytes] = []
        self.prompt_ranks: list[int] = []
        self.awaits_scores = bool(to_score)
        self._to_score = to_score
        self._end: tuple[FinishReason | None, str | None] | None = None  # a finish, or a failure

    @property
    def ended(self) -> bool:
        return self.finish is not None or self.failure is not None

    @property
    def has_all_tokens(self) -> bool:
        return self._end is not None or is_complete(self._contract, self.tokens)

    def fail(self, reason: str) -> None:
        if not self.ended:
            self.failure = reason

    def take(self, output: Output) -> None:
        """Adds what is new. Repeats, gaps and output of an older epoch change nothing."""
        known = len(self.tokens) - output["from"]
        if self._end or self.ended or output["epoch"] < self.epoch or known < 0:
            return
        self.epoch = output["epoch"]
        tokens = output["tokens"]
        if self.tokens[output["from"] : output["from"] + len(tokens)] != tokens[:known]:
            raise BadOutput("it changed tokens that it had released")
        if len(tokens) > known:
            self._extend(output, known)
        if is_complete(self._contract, self.tokens):
            stopped = bool(self.tokens) and self.tokens[-1] in self._contract["stop"]
            self._end = "stop" if stopped else "length", None
        elif output["final"] and len(tokens) >= known:
            if output.get("finish") == Action.FINISH:
                raise BadOutput("it finished without a stop token, short of max_new")
            self._end = None, output.get("x_reason", "the verifier failed the session")
            self.awaits_scores &= bool(self.tokens)  # else there is no chunk for them to go with
        if self._end and not self.awaits_scores:
            self.finish, self.failure = self._end

    def take_scores(self, page: PromptScores) -> None:
        """Adds the page that follows the scores so far."""
        if self.ended:
            return
        start, logprobs = len(self.prompt_ranks), page["logprobs"]
        tokens = self._to_score[start : start + len(logprobs)]
        if page["from"] != start or not len(tokens) == len(logprobs) == len(page["ranks"]):
            raise BadOutput("it sent scores for other positions of the prompt")
        for token, entry in zip(tokens, logprobs, strict=True):
            if len(entry) % 8 or entry[:4] != token.to_bytes(4, "little"):
                raise BadOutput("it sent scores for other tokens than the prompt's")
        self.prompt_logprobs += logprobs
        self.prompt_ranks += page["ranks"]
        self.awaits_scores = len(self.prompt_ranks) < len(self._to_score)
        if self._end and not self.awaits_scores:
            self.finish, self.failure = self._end

    def _extend(self, output: Output, known: int) -> None:
        tokens = output["tokens"]
        fresh = tokens[known:]
        if max(fresh) >= 2**32 or len(self.tokens) + len(fresh) > self._contract["max_new"]:
            raise BadOutput("it sent tokens that the contract does not allow")
        digest = wire.chain_extend(self.digest, fresh)
        if output.get("x_digest", digest) != digest:
            raise BadOutput("its digest does not match its tokens")
        if self._logprobs is not None:
            if len(output.get("x_logprobs", ())) != len(tokens):
                raise BadOutput("it left out logprobs")
            self._logprobs += output["x_logprobs"][known:]
        if self._origins is not None and len(output.get("x_origins", b"")) == len(tokens):
            self._origins += output["x_origins"][known:]
        else:
            self._origins = None
        self.tokens += fresh
        self.digest = digest

    def take_history(self, session: bytes, history: History) -> None:
        """Catches up with the commit log, which a failed verifier may have been ahead on."""
        if len(history.tokens) < len(self.tokens):
            raise BadOutput("its log is shorter than its output")
        self.take(
            {
                "session": session,
                "epoch": history.epoch,
                "from": 0,
                "tokens": history.tokens,
                "final": history.failed,
                "x_origins": bytes(history.origins),
                "x_logprobs": history.logprobs,
            }
        )

    def chunk(self, start: int, end: int | None = None) -> Chunk:
        """A span of the output. Only one that is left open at the end tells of the finish."""
        return Chunk(
            self.tokens[start:end],
            None if self._origins is None else bytes(self._origins[start:end]),
            None if self._logprobs is None else self._logprobs[start:end],
            self.finish if end is None else None,
        )
