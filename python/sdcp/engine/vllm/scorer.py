"""vLLM's executor as a `Scorer`, with our own block tables in place of its scheduler."""

from collections.abc import Sequence

import numpy as np
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from sdcp.engine.base import Job, Logits, UnsupportedModel
from sdcp.engine.batches import batches
from sdcp.engine.spec import EngineSpec
from sdcp.engine.vllm.core import Engine
from sdcp.engine.vllm.worker import Delivery


class VllmScorer(Engine):
    """Scores a model with only attention. Each job is a new request that has KV up to its start."""

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        kv = self._core.scheduler.kv_cache_config
        if len(kv.kv_cache_groups) != 1 or kv.has_mamba_layers:
            raise UnsupportedModel(
                f"vLLM cannot roll {spec.card.name} back as far as a drafter must; "
                "draft with a GGUF file of it, on llama.cpp"
            )
        self.block_tokens: int = kv.kv_cache_groups[0].block_size
        self._free = list(range(self.blocks, 0, -1))
        self._tables: dict[int, list[int]] = {}
        self._requests: set[str] = set()  # of the latest step

    def score(self, jobs: Sequence[Job]) -> Logits:
        for job in jobs:
            self._resize(job.sequence, job.start)
        limits = self._config.scheduler_config
        parts = list(batches(jobs, limits.max_num_batched_tokens, limits.max_num_seqs))
        delivery = self._delivery if len(parts) == 1 else Delivery.ARRAY
        found = [rows for part in parts if (rows := self._run(part, delivery)) is not None]
        if len(found) == 1:
            return self._received(found[0])
        return np.concatenate([np.empty((0, self.vocab), np.float32), *found])

    def release(self, sequence: int) -> None:
        self._free += self._tables.pop(sequence, ())

    def _resize(self, sequence: int, length: int) -> list[int]:
        table, needed = self._tables.setdefault(sequence, []), -(-length // self.block_tokens)
        self._free += table[needed:]
        table[needed:] = [self._free.pop() for _ in range(needed - len(table))]
        return table

    def _run(self, jobs: Sequence[Job], delivery: Delivery) -> Logits | None:
        step = SchedulerOutput.make_empty()
        step.finished_req_ids, self._requests = self._requests, {str(job.sequence) for job in jobs}
        for sequence, start, tokens, _ in jobs:
            padded = [0] * start + list(tokens)  # only the KV of earlier tokens is read
            step.scheduled_new_reqs.append(
                NewRequestData(
                    req_id=str(sequence),
                    prompt_token_ids=padded,
                    prefill_token_ids=padded,
                    block_ids=(self._resize(sequence, len(padded))[:],),
                    num_computed_tokens=start,
                    mm_features=[],
                    sampling_params=None,
                    pooling_params=None,
                    lora_request=None,
                )
            )
            step.num_scheduled_tokens[str(sequence)] = len(tokens)
            step.total_num_scheduled_tokens += len(tokens)
        rows = [(str(job.sequence), job.rows) for job in jobs if job.rows]
        delivered: Logits | None = self.call("sdcp_score", step, rows, delivery)
        return delivered
