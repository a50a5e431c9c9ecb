"""What runs inside each of vLLM's ranks: a step that is cut in two at the sampler."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.distributed import get_tp_group
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    SpeculatorConfig,
    register_speculative_method,
)

from sdcp.engine.torch.logits import PassLogits, deliver

METHOD = "sdcp"


class Delivery(Enum):
    """How logits get to the judge."""

    ARRAY = auto()  # whole rows, on the host
    TENSOR = auto()  # `DeviceLogits`, since the judge is in this process
    REDUCTIONS = auto()  # each row's best; `sdcp_reduce` gives more on request


class NoDrafts(BaseSpeculator):  # type: ignore[misc]
    """A speculative method that drafts nothing. It makes vLLM reserve room for others' drafts."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        shape = vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens
        self._nothing = torch.full(shape, -1, dtype=torch.int64, device=device)

    def init_cudagraph_manager(self, cudagraph_mode: object) -> None:
        """It runs no model."""

    def capture(self) -> None:
        """It runs no model."""

    def propose(self, input_batch: Any, *args: object, **kwargs: object) -> torch.Tensor:
        return self._nothing[: input_batch.num_reqs]


class _NoDraftsConfig(SpeculatorConfig):  # type: ignore[misc]
    speculator_class = f"{__name__}.{NoDrafts.__name__}"


register_speculative_method(METHOD, _NoDraftsConfig)


class Extension:
    """Methods that vLLM adds to its worker class. Only the rank that has the logits answers."""

    model_runner: Any
    execute_model: Any
    sample_tokens: Any
    _sdcp_logits: PassLogits | None = None

    @torch.inference_mode()
    def sdcp_forward(
        self, step: Any, delivery: Delivery
    ) -> tuple[list[str], list[int], Any] | None:
        """Runs a step up to its logits. Returns its requests, where their rows begin, and those."""
        runner, states = self.model_runner, self.model_runner.req_states
        # The runner takes only the drafts' lengths from the step.
        if drafts := step.scheduled_spec_decode_tokens:
            tokens = _padded(list(drafts.values()), states.draft_tokens.shape[1])
            indices = torch.tensor([states.req_id_to_index[request] for request in drafts])
            states.draft_tokens[indices.to(runner.device)] = tokens.to(runner.device)
        self.execute_model(step)
        if not step.total_num_scheduled_tokens or not runner.is_last_pp_rank:
            return None
        state = runner.execute_model_state
        batch = state.input_batch
        logits = _logits(self, state.hidden_states[batch.logits_indices], delivery)
        return None if logits is None else (batch.req_ids, batch.cu_num_logits_np.tolist(), logits)

    @torch.inference_mode()
    def sdcp_prompt_rows(self, request: str, offset: int, count: int) -> Any:
        """After `sdcp_forward`: whole rows of logits, for a span of a request's tokens in it."""
        runner = self.model_runner
        if not runner.is_last_pp_rank:
            return None
        state = runner.execute_model_state
        batch = state.input_batch
        index = batch.req_ids.index(request)
        first = batch.query_start_loc_np[index] + offset
        _map_adapters(runner, batch, count * (np.arange(batch.num_reqs) == index))
        rows = _logits(self, state.hidden_states[first : first + count], Delivery.ARRAY)
        _map_adapters(runner, batch, np.diff(batch.cu_num_logits_np))
        return rows

    @torch.inference_mode()
    def sdcp_finish(
        self, emitted: Mapping[str, list[int]], with_head: bool
    ) -> tuple[Any, dict[str, list[int]]] | None:
        """Ends the step as if these tokens had been sampled. Returns its output and head drafts."""
        runner = self.model_runner

        def sample(hidden_states: object, batch: Any, grammar: object) -> tuple[Any, ...]:
            rounds = [emitted.get(request, []) for request in batch.req_ids]
            counts = np.fromiter(map(len, rounds), np.int32, len(rounds))
            rejected = np.where(counts > 0, np.diff(batch.cu_num_logits_np) - counts, 0)
            both = torch.from_numpy(np.array([counts, rejected], np.int32)).to(runner.device)
            width = runner.decode_query_len if batch.num_draft_tokens else 1
            tokens = _padded(rounds, width).to(runner.device)
            return SamplerOutput(tokens, None, None, *both), *both

        runner.sample = sample
        output = self.sample_tokens(None)
        if not runner.is_last_pp_rank:
            # It would learn of these tokens only some steps later, since vLLM overlaps batches.
            for _ in range(len(runner.pp_handler.queue)):
                runner.update_pp_decode_requests(has_forward=False)
            return None
        if isinstance(output, AsyncModelRunnerOutput):
            output = output.get_output()
        if get_tp_group().rank_in_group:
            return None
        if not with_head:
            return output, {}
        indices = [runner.req_states.req_id_to_index[request] for request in emitted]
        drafts = runner.req_states.draft_tokens[indices].tolist()
        return output, dict(zip(emitted, drafts, strict=True))

    @torch.inference_mode()
    def sdcp_score(self, step: Any, rows: Sequence[tuple[str, int]], delivery: Delivery) -> Any:
        """Runs a step of prefills. Returns the logits of so many last tokens of these requests."""
        runner = self.model_runner
        self.execute_model(step)
        state, runner.execute_model_state = runner.execute_model_state, None
        if not rows or not runner.is_last_pp_rank:
            return None
        batch = state.input_batch
        ends = dict(zip(batch.req_ids, batch.query_start_loc_np[1:].tolist(), strict=False))
        indices = [
            at for request, count in rows for at in range(ends[request] - count, ends[request])
        ]
        return _logits(self, state.hidden_states[indices], delivery)

    @torch.inference_mode()
    def sdcp_reduce(self, name: str, *args: object) -> Any:
        """A member of the latest pass's `Reductions`, called if there are arguments."""
        if self._sdcp_logits is None:
            return None
        member = getattr(self._sdcp_logits, name)
        return member(*args) if args else member


def _logits(worker: Extension, hidden_states: torch.Tensor, delivery: Delivery) -> Any:
    runner = worker.model_runner
    logits = runner.model_state.compute_sample_logits(hidden_states)  # every rank takes part
    if get_tp_group().rank_in_group:
        return None
    logits = logits[:, : runner.vocab_size]
    if runner.masked_token_ids is not None:
        logits.index_fill_(-1, runner.masked_token_ids, -torch.inf)
    if delivery is not Delivery.REDUCTIONS:
        return deliver(logits, delivery is Delivery.TENSOR)
    worker._sdcp_logits = PassLogits(logits)
    return worker._sdcp_logits.best


def _map_adapters(runner: Any, batch: Any, rows: NDArray[np.int64]) -> None:
    """Tells the output layer, which an adapter may change, how many rows each request has."""
    if runner.lora_config:
        requests = batch.req_ids, batch.idx_mapping_np, batch.num_scheduled_tokens
        runner._set_active_loras(*runner.lora_state.make_lora_inputs(*requests, rows))


def _padded(rows: Sequence[list[int]], width: int) -> torch.Tensor:
    return torch.from_numpy(np.array([row + [-1] * (width - len(row)) for row in rows], np.int64))
