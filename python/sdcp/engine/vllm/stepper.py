"""Steps vLLM's scheduler and model runner, so that tokens are emitted only by our rounds.

vLLM samples when a prefill ends. So a sequence is opened without its last token, which is then
*forced* as that sample.
"""

import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from sdcp.engine.base import Logits, UnsupportedModel
from sdcp.engine.spec import EngineSpec
from sdcp.engine.stepping import Decide, Stepped
from sdcp.engine.vllm.core import Engine

_NEVER = 1 << 62  # a step's number
_SCORED_TOKENS = 512  # of prefill in a step, while a prompt's rows are wanted
_ROWS_AT_ONCE = 64


@dataclass(slots=True)
class _Open:
    """A sequence that the scheduler has."""

    number: int
    request: Any
    forced: int | None  # until its prefill ends
    reused: int = 0
    # A sequence of one token has no prefill to end. Its first row comes from a step of its own.
    is_lone: bool = False
    first_row: NDArray[np.float32] | None = None


class VllmStepper(Engine):
    """A `Stepper` with `PromptRows`, on vLLM's engine core."""

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        config, self._scheduler = self._config, self._core.scheduler
        self.max_sequences: int = config.scheduler_config.max_num_seqs
        self.max_draft: int = config.num_speculative_tokens
        self._slots_per_round: int = config.speculative_config.max_num_new_slots_for_drafting
        batched = config.scheduler_config.max_num_batched_tokens
        self.step_tokens: int = min(self._scheduler.max_num_scheduled_tokens, batched)
        if self.step_tokens <= self.max_draft + self._slots_per_round:
            raise UnsupportedModel("--max-num-batched-tokens leaves no room for a whole round")
        # Without this it pads a prefill of one token with drafts, which a hybrid's state keeps.
        self._scheduler.dynamic_sd_lookup = [self.max_draft] * (self.max_sequences + 1)
        self._scheduler.pp_microbatch_cap = None  # there is one batch at a time
        self._has_head = spec.card.head is not None
        self._adapters = {
            adapter.model: LoRARequest(adapter.model.hex(), number, str(adapter.path))
            for number, adapter in enumerate(spec.card.adapters, 1)
        }
        for adapter in self._adapters.values():  # so that a bad one ends the start, not a step
            self._core.add_lora(adapter)
        self._ids = map(str, itertools.count())
        self._by_number: dict[int, _Open] = {}
        self._by_id: dict[str, _Open] = {}
        self._rows_wanted: dict[str, tuple[range, Callable[[Logits], None]]] = {}  # by id
        self._token_budget: int = self._scheduler.max_num_scheduled_tokens
        # A hybrid's prefill advances by whole blocks.
        self._scored_tokens: int = max(_SCORED_TOKENS, config.cache_config.block_size)

    def open(
        self, number: int, tokens: list[int], scope: bytes | None, adapter: bytes | None
    ) -> None:
        self._open(number, tokens, scope, adapter, computes_all=False)

    def open_with_rows(
        self,
        number: int,
        tokens: list[int],
        scope: bytes | None,
        adapter: bytes | None,
        positions: range,
        take: Callable[[Logits], None],
    ) -> None:
        id_ = self._open(number, tokens, scope, adapter, computes_all=True)
        self._rows_wanted[id_] = positions, take

    def _open(
        self,
        number: int,
        tokens: list[int],
        scope: bytes | None,
        adapter: bytes | None,
        computes_all: bool,
    ) -> str:
        prompt, is_lone = tokens[:-1] or tokens, len(tokens) == 1
        id_, room = next(self._ids), self.context - len(prompt)
        request = Request(
            id_,
            prompt,
            SamplingParams(
                temperature=0,
                max_tokens=room,
                ignore_eos=True,
                detokenize=False,
                skip_reading_prefix_cache=computes_all,
            ),
            None,
            lora_request=None if adapter is None else self._adapters[adapter],
            cache_salt=f"alone-{id_}" if scope is None else f"scope-{scope.hex()}",
            block_hasher=self._core.request_block_hasher,
        )
        opened = _Open(number, request, None if is_lone else tokens[-1], is_lone=is_lone)
        self._by_number[number] = self._by_id[request.request_id] = opened
        if not is_lone:
            self._core.add_request(request)
        return id_

    def release(self, number: int) -> None:
        if (opened := self._by_number.pop(number, None)) is not None:
            del self._by_id[opened.request.request_id]
            self._rows_wanted.pop(opened.request.request_id, None)
            self._core.abort_requests([opened.request.request_id])

    def step(self, drafts: Mapping[int, list[int]], decide: Decide) -> Stepped:
        began = time.perf_counter()
        lone = [n for n in drafts if self._by_number[n].is_lone]
        step = self._schedule(drafts)
        forwarded = self.call("sdcp_forward", step, self._delivery)
        emitted: dict[str, list[int]] = {}
        prefilled: dict[int, int] = {}
        head_drafts: dict[int, list[int]] = {}
        dropped = [self._by_id[each].number for each in step.preempted_req_ids or ()]
        preemptions, deciding_s = len(dropped), 0.0
        # Left in the queue, it could be scheduled in a step that does not offer its round.
        dropped += [n for n in lone if self._by_number[n].request.num_computed_tokens == 0]
        if forwarded is not None:
            for new in step.scheduled_new_reqs:
                self._by_id[new.req_id].reused = new.num_computed_tokens
            if self._rows_wanted:
                self._give_prompt_rows(step.num_scheduled_tokens)
            ids, starts, delivered = forwarded
            logits, deciding_at = self._received(delivered), time.perf_counter()
            for id_, start, end in zip(ids, starts, starts[1:], strict=False):
                opened = self._by_id[id_]
                if opened.forced is None:
                    draft = drafts[opened.number]
                    emitted[id_], goes_on = _decide(opened, draft, logits[start:end], decide)
                    dropped += [] if goes_on else [opened.number]
                elif not opened.request.is_prefill_chunk:
                    emitted[id_], opened.forced = [opened.forced], None
                    prefilled[opened.number] = opened.reused
            deciding_s = time.perf_counter() - deciding_at
            output, expected = self.call("sdcp_finish", emitted, self._has_head)
            self._scheduler.update_from_output(step, output)
            for id_, tokens in expected.items():
                usable = itertools.takewhile(range(self.vocab).__contains__, tokens)
                head_drafts[self._by_id[id_].number] = list(usable)
        for number in dropped:
            self.release(number)
        used = round(self._scheduler.kv_cache_manager.usage * self.blocks)
        tokens, seconds = step.total_num_scheduled_tokens, time.perf_counter() - began - deciding_s
        return Stepped(tokens, seconds, prefilled, dropped, preemptions, head_drafts, used)

    def _give_prompt_rows(self, scheduled: Mapping[str, int]) -> None:
        """Hands out the wanted rows among the positions that the step in progress has computed."""
        for id_ in scheduled.keys() & self._rows_wanted.keys():
            positions, take = self._rows_wanted[id_]
            computed = self._by_id[id_].request.num_computed_tokens  # this step's included
            start, end = computed - scheduled[id_], min(computed, positions.stop)
            for first in range(max(start, positions.start), end, _ROWS_AT_ONCE):
                count = min(_ROWS_AT_ONCE, end - first)
                take(self._received(self.call("sdcp_prompt_rows", id_, first - start, count)))
            if end == positions.stop:
                del self._rows_wanted[id_]

    def _schedule(self, drafts: Mapping[int, list[int]]) -> Any:
        """Has the scheduler take these rounds whole, before any prefill, and no other round."""
        scheduler, room = self._scheduler, self.step_tokens
        scheduler.running.sort(key=lambda each: self._by_id[each.request_id].forced is not None)
        for request in scheduler.running:
            if self._by_id[request.request_id].forced is None:
                request.next_decode_eligible_step, request.spec_token_ids = _NEVER, []
        for number, draft in drafts.items():
            opened = self._by_number[number]
            if opened.is_lone and opened.first_row is None:
                self._core.add_request(opened.request)
            elif (needed := len(draft) + 1 + self._slots_per_round) <= room:
                room -= needed
                opened.request.next_decode_eligible_step = 0
                opened.request.spec_token_ids = draft[opened.is_lone :]
        scheduler.max_num_scheduled_tokens = self._token_budget
        if self._rows_wanted:  # each is read on the host, and rounds would wait for that
            most = self.step_tokens - room + self._scored_tokens
            scheduler.max_num_scheduled_tokens = min(self._token_budget, most)
        return scheduler.schedule()


def _decide(
    opened: _Open, draft: list[int], rows: Logits, decide: Decide
) -> tuple[list[int], bool]:
    """The tokens that vLLM is to take as sampled, and whether it can go on from them."""
    if opened.is_lone and draft:
        if opened.first_row is None:
            opened.first_row = np.array(rows)
            return draft[:1], True
        decide(opened.number, np.concatenate([opened.first_row, np.asarray(rows)]))
        return [], False  # the first token of the draft may not stand
    if len(rows) != len(draft) + 1:
        raise RuntimeError(f"vLLM's scheduler cut a draft of {len(draft)} to {len(rows) - 1}")
    opened.is_lone = False
    tokens = decide(opened.number, rows)
    return tokens, bool(tokens)
