"""Which verifiers can hold a session, and which of them should (section 6.1). No I/O."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import cast
from weakref import WeakKeyDictionary

from sdcp._native import wire
from sdcp.protocol.contract import feature_for
from sdcp.protocol.messages import Contract, Options
from sdcp.router.registry import Instance
from sdcp.router.request import Request

_UNLIMITED_ANSWER_TOKENS = 1024
_STRIDE_TOKENS = 64
_STRIDES_REMEMBERED = 512
_STRIDES_INDEXED = 1 << 16
_TOKENS_WORTH_A_SESSION = 128
_MOST_SESSIONS_AHEAD = 6  # a popular prefix must not pile every request on one verifier


def honoured(peer: Instance, options: Options) -> Options:
    """Those of the options whose features the peer lists."""
    return cast(Options, {key: each for key, each in options.items() if peer.has(feature_for(key))})


def honours(verifier: Instance, request: Request) -> bool:
    """Whether it lists the feature of every option. It would skip any other without a word."""
    return len(honoured(verifier, request.options)) == len(request.options)


def can_serve(verifier: Instance, request: Request, contract: Contract) -> bool:
    """Whether a verifier of the session's variant can take it over from another."""
    needed = len(request.prompt) + contract["max_new"]
    return (
        contract["rule"] in verifier.rules
        and honours(verifier, request)
        and needed <= verifier.context(request.target)
    )


def roomy(request: Request, verifiers: Sequence[Instance]) -> list[Instance]:
    """Those whose context holds the request, or else those with about the most room.

    An answer without a limit is taken to need some room, and not all of the longest context.
    """
    contexts = [verifier.context(request.target) for verifier in verifiers]
    answer = _UNLIMITED_ANSWER_TOKENS if request.max_tokens is None else request.max_tokens
    longest = max(contexts, default=0)
    needed = len(request.prompt) + max(1, answer)
    if needed > longest:  # contexts that memory has cut differ a little, and should share the load
        needed = longest - max(0, longest - len(request.prompt)) // 10
    return [v for v, context in zip(verifiers, contexts, strict=True) if context >= needed]


class Affinity:
    """Prefix-aware routing: prefers a verifier that may still hold the KV of a prompt's start."""

    def __init__(self) -> None:
        self._seen: WeakKeyDictionary[Instance, OrderedDict[bytes, str]] = WeakKeyDictionary()
        self._latest: OrderedDict[bytes, str] = OrderedDict()  # where each prefix last went

    def holders(self, request: Request) -> list[str]:
        """The URIs of verifiers that are worth comparing, however many others there are."""
        return [self._latest[digest] for digest in _digests(request) if digest in self._latest]

    def place(self, request: Request, verifiers: Sequence[Instance]) -> Instance:
        digests = _digests(request)

        def cost(verifier: Instance) -> float:
            seen = self._seen.get(verifier, ())
            held_tokens = _STRIDE_TOKENS * sum(digest in seen for digest in digests)
            return verifier.load_score - min(
                held_tokens / _TOKENS_WORTH_A_SESSION, _MOST_SESSIONS_AHEAD
            )

        chosen = min(verifiers, key=cost)
        seen = self._seen.setdefault(chosen, OrderedDict())
        for recent, limit in ((seen, _STRIDES_REMEMBERED), (self._latest, _STRIDES_INDEXED)):
            for digest in reversed(digests):
                recent[digest] = chosen.uri
                recent.move_to_end(digest)
            while len(recent) > limit:
                recent.popitem(last=False)
        return chosen


def _digests(request: Request) -> list[bytes]:
    """A digest of the scope and the prompt up to the end of each whole stride."""
    digests = [hashlib.sha256(request.kv_scope).digest()]
    last = min(len(request.prompt), _STRIDES_REMEMBERED * _STRIDE_TOKENS)
    for end in range(_STRIDE_TOKENS, last + 1, _STRIDE_TOKENS):
        digests.append(wire.chain_extend(digests[-1], request.prompt[end - _STRIDE_TOKENS : end]))
    return digests[1:]
