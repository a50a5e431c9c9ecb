"""Starts and stops vLLM's ranks, and calls our extension in them."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import numpy as np
import vllm
from numpy.typing import NDArray
from vllm.platforms import current_platform
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from sdcp.engine.base import EngineLost, Logits, UnsupportedModel
from sdcp.engine.spec import EngineSpec
from sdcp.engine.torch.logits import TorchLogits
from sdcp.engine.vllm import arguments, hosts
from sdcp.engine.vllm.worker import Delivery

# A rank has global state, so a process runs only one. Further engines' ranks get processes.
_in_process = threading.Lock()


class _Ranks:
    """A `Spread` over the ranks of an executor."""

    def __init__(self) -> None:
        self.lost: Future[str] = Future()

    def _watch(self, executor: Any, config: Any) -> None:
        self._executor = executor
        executor.register_failure_callback(lambda: self._lose("one of vLLM's ranks has died"))
        if config.parallel_config.nnodes > 1:
            hosts.watch(config.parallel_config, self._lose)

    def _lose(self, cause: str) -> None:
        with suppress(InvalidStateError):
            self.lost.set_result(cause)

    def close(self) -> None:
        self._lose("it was closed")
        if isinstance(self._executor, MultiprocExecutor):  # a rank in this process may be in a step
            self._executor.shutdown()


class Follower(_Ranks):
    """The ranks on a machine other than the verifier's. They take their orders from there."""

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__()
        config = arguments.configure(spec, in_process=False)
        if not config.parallel_config.node_rank:
            raise UnsupportedModel("a worker needs the engine arguments --nnodes and --node-rank")
        self._watch(MultiprocExecutor(config), config)


class Engine(_Ranks):
    """vLLM's engine core, as a `Spread`, `Rounded` and `Described`."""

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__()
        yields = spec.is_drafter and spec.neighbours.in_process  # a verifier gains more by it
        in_process = not yields and _in_process.acquire(blocking=False)
        self._config = config = arguments.configure(spec, in_process)
        if config.parallel_config.node_rank:
            raise UnsupportedModel("only a worker has a --node-rank; run it with `sdcp worker`")
        self._core = EngineCore(config, Executor.get_class(config), False)
        self._watch(self._core.model_executor, config)
        ranks, device = config.parallel_config.world_size, current_platform.device_type
        self.engine = f"vllm {vllm.__version__}"
        self.device = device if ranks == 1 else f"{device} x{ranks}"
        self.precision = arguments.describe(config)
        self.vocab: int = config.model_config.get_vocab_size()
        self.context: int = config.model_config.max_model_len
        self.blocks: int = self._core.scheduler.kv_cache_config.num_blocks - 1  # 0 is a null block
        is_remote = isinstance(self._executor, MultiprocExecutor)
        self._delivery = Delivery.ARRAY
        if spec.options.device_logits and (is_remote or device != "cpu"):
            self._delivery = Delivery.REDUCTIONS if is_remote else Delivery.TENSOR

    def call(self, method: str, *args: object) -> Any:
        """Calls a method of the `Extension` in every rank. Returns the one answer, if any."""
        if self.lost.done():
            raise EngineLost(self.lost.result())
        answers = self._executor.collective_rpc(method, args=args)
        return next((answer for answer in answers if answer is not None), None)

    def _received(self, delivered: Any) -> Logits:
        """The logits that the extension has delivered. They last until the next pass."""
        if isinstance(delivered, tuple):
            return TorchLogits(_RemoteLogits(self, delivered), range(len(delivered[0])))
        if isinstance(delivered, np.ndarray):  # one from another process is read-only
            return np.require(delivered, requirements=("C", "W"))
        return cast(Logits, delivered)


class _RemoteLogits:
    """The `Reductions` of logits that stay in another process, so that few rows leave it."""

    def __init__(self, engine: Engine, best: tuple[NDArray[np.int64], NDArray[np.float32]]) -> None:
        self.vocab, self.best = engine.vocab, best
        self.coupled: Any = ()
        self._call = engine.call

    @cached_property
    def top(self) -> Any:
        return self._call("sdcp_reduce", "top")

    @cached_property
    def ceilings(self) -> Any:
        return self._call("sdcp_reduce", "ceilings")

    def level(self, temperature: float, rows: slice) -> Any:
        return self._call("sdcp_reduce", "level", temperature, rows)

    def fetch(self, rows: slice) -> Any:
        return np.array(self._call("sdcp_reduce", "fetch", rows))  # what arrives is read-only
