"""The `sdcp` command, with a fault that can be turned on in llama.cpp's rollback."""

from sdcp.cli.main import main
from sdcp.engine.base import Job
from sdcp.engine.llama_cpp.scorer import LlamaScorer
from tests.engines.faults import is_broken

_roll_back = LlamaScorer._roll_back


def roll_back(self, held, length, adapter):
    """With the fault `state`, the first rejected token takes the place of the last accepted."""
    if not (is_broken("state") and 0 < length < len(held.tokens)):
        return _roll_back(self, held, length, adapter)
    rejected = held.tokens[length]
    _roll_back(self, held, length - 1, adapter)
    self._llama.forward([Job(held.slot, length - 1, [rejected], 0)], adapter)
    held.tokens.append(rejected)
    return None


if __name__ == "__main__":
    LlamaScorer._roll_back = roll_back
    main()
