"""A `Stepper` on the toy model. It stands in for vLLM, so that the verifier's side runs quickly."""

import time

import numpy as np

from sdcp.engine.stepping import Stepped
from tests.support.toy import ToyScorer


class ToyStepper:
    """Its head is the toy model with noise. An adapter's first byte seeds another model."""

    blocks, step_tokens = 100, 64

    def __init__(self, head=None, max_draft=4, max_sequences=8, preempt_every=0, vocab=32):
        self.vocab, self.context = vocab, 4096
        self.max_draft, self.max_sequences = max_draft, max_sequences
        self.failure = None
        self.opened = []  # each sequence's scope, in order
        self._head, self._preempt_every, self._steps = head, preempt_every, 0
        self._held, self._prefilling = {}, set()

    def open(self, number, tokens, scope, adapter):
        assert number not in self._held and len(self._held) < self.max_sequences
        self._held[number] = tokens, ToyScorer(adapter[0] if adapter else 0, vocab=self.vocab)
        self._prefilling |= {number} if len(tokens) > 1 else set()
        self.opened.append(scope)

    def release(self, number):
        self._held.pop(number, None)
        self._prefilling.discard(number)

    def step(self, drafts, decide):
        if self.failure:
            raise self.failure
        time.sleep(0.001)
        self._steps += 1
        preempts = self._preempt_every and self._steps % self._preempt_every == 0
        dropped, count, expected = [*self._held][-1:] if preempts else [], 0, {}
        preemptions = len(dropped)
        for number, draft in drafts.items():
            assert number not in self._prefilling and len(draft) <= self.max_draft
            if number in dropped:
                continue
            tokens, model = self._held[number]
            rows = [model.logits(tokens + draft[:end]) for end in range(len(draft) + 1)]
            count += len(rows)
            tokens += (emitted := decide(number, np.stack(rows)))
            dropped += [] if emitted else [number]
            if self._head:
                expected[number] = self._head.greedy(tokens, self.max_draft)
        for number in dropped:
            self.release(number)
        prefilled, self._prefilling = dict.fromkeys(self._prefilling, 0), set()
        return Stepped(count + len(prefilled), 0.001, prefilled, dropped, preemptions, expected, 1)


class ToyStepperWithRows(ToyStepper):
    """Has `PromptRows`. Such a prefill takes 16 positions a step."""

    def __init__(self, **options):
        super().__init__(**options)
        self._rows = {}

    def open_with_rows(self, number, tokens, scope, adapter, positions, take):
        self.open(number, tokens, scope, adapter)
        self._prefilling.remove(number)
        self._rows[number] = positions, take

    def release(self, number):
        super().release(number)
        self._rows.pop(number, None)

    def step(self, drafts, decide):
        count = len(self._rows)
        for number, (positions, take) in list(self._rows.items()):
            tokens, model = self._held[number]
            take(np.stack([model.logits(tokens[: at + 1]) for at in positions[:16]]))
            self._rows[number] = positions[16:], take
            if not positions[16:]:
                del self._rows[number]
                self._prefilling.add(number)
        done = super().step(drafts, decide)
        return done._replace(tokens=done.tokens + count)
