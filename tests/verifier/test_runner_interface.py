"""A verifier serves on any `Runner`. This one stands for an engine with its own scheduler."""

import itertools

import numpy as np

from sdcp.runner.base import Pass
from sdcp.runner.scheduler import Sequence
from tests.support.toy import ToyScorer

MODEL = ToyScorer()


class Stateless:
    """Scores every round from its first token, and keeps no KV."""

    vocab = MODEL.vocab
    context = longest = MODEL.context

    def runner(self, thread):
        self._thread, self._numbers = thread, itertools.count(1)
        return self

    def readings(self):
        return []

    async def warm_up(self):
        return []

    def open(self, tokens, scope):
        return Sequence(next(self._numbers), tokens, None)

    def close(self, sequence):
        pass

    async def step(self, rounds, judge):
        wanted = [(s, s.tokens + s.draft, rows) for s, rows in rounds.items() if rows]
        work = [(sequence, tokens, rows, judge(sequence)) for sequence, tokens, rows in wanted]

        def run():
            return {
                sequence: judged(np.stack([MODEL.logits(tokens[:end]) for end in ends]))
                for sequence, tokens, rows, judged in work
                for ends in [range(len(tokens) - rows + 1, len(tokens) + 1)]
            }

        return Pass(await self._thread.call(run), len(work), 0.001, []) if work else None


async def test_the_output_is_the_targets_with_and_without_a_drafter(rig):
    await rig.router()
    verifier = await rig.verifier(Stateless())
    assert await rig.tokens([1, 2, 3], max_tokens=20) == MODEL.greedy([1, 2, 3], 20)
    await rig.drafter(ToyScorer(noise=0.5))
    assert await rig.tokens([4, 5], max_tokens=40) == MODEL.greedy([4, 5], 40)
    assert verifier.metric("sdcp_spec_decode_num_accepted_tokens_total") > 0
