"""Counts what the tuned CUDA path does for Llama-3.1-8B, with no GPU.

python -m bench.launches [--json]

The engine's own code runs on fake CUDA tensors, which have shapes and devices but no values. Each
operation of torch that is no view counts as a kernel, as does each launch of Triton.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from bench.gpu.plan import PLANS
from sdcp.engine.base import Job
from sdcp.engine.llama.config import LlamaConfig, parse
from sdcp.engine.llama.weights import Layer, Projection, Weights
from sdcp.engine.torch.compute import Dense
from sdcp.engine.torch.kv import TorchKv
from sdcp.engine.torch.llama import kv_samples
from sdcp.engine.torch.tuned.launch import is_hopper
from sdcp.engine.torch.tuned.model import TunedLlama
from sdcp.engine.torch.tuned.scorer import TunedScorer
from sdcp.protocol.codes import Rule
from sdcp.sampling.chain import ProcessorChain
from sdcp.sampling.judge import Judge

LLAMA_8B = PLANS["cuda"].target.config
STREAMS, CONTEXT, DRAFT = 8, 2000, 4
_DEVICE = torch.device("cuda:0")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Counts:
    launches: list[Launch] = field(default_factory=list)  # of Triton's kernels
    kernels: int = 0  # those, and torch's
    fetches: int = 0
    kv_bytes_copied: int = 0  # what torch makes of the KV; Triton's kernels read it in place


class Recorder(TorchDispatchMode):
    """Counts the operations on a fake device, and runs those on the host for real."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = Counts()
        self.kv: Sequence[Tensor] = ()

    def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = (kwargs or {}) | ({"pin_memory": False} if "pin_memory" in (kwargs or {}) else {})
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if op.has_kernel_for_dispatch_key(_COMPOSITE):  # inference mode leaves these whole
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if not any(each.is_cuda for each in inputs) and kwargs.get("device", None) != _DEVICE:
            with unset_fake_temporarily():
                return op(*args, **kwargs)
        if op is torch.ops.aten._to_copy.default and args[0].is_cpu:  # fakes would try it
            return torch.empty(args[0].shape, dtype=args[0].dtype, device=_DEVICE)
        result = op(*args, **kwargs)
        if op.is_view or "empty" in op.__name__:
            return result
        if not tree_leaves(result)[0].is_cuda:
            self.counts.fetches += 1
            with unset_fake_temporarily():
                return torch.ones(result.shape, dtype=result.dtype)
        self.counts.kernels += 1
        if any(
            each.untyped_storage() is side.untyped_storage() for each in inputs for side in self.kv
        ):
            self.counts.kv_bytes_copied += result.nbytes
        return result

    def launch(self, kernel: Any, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(each, Tensor) and not each.is_cuda for each in args):
            raise ValueError(f"{kernel.fn.__name__} was given a tensor of the host")
        self.counts.launches.append(Launch(kernel, args, kwargs))
        self.counts.kernels += 1

    def take(self) -> Counts:
        counts, self.counts = self.counts, Counts()
        return counts


@contextmanager
def fake_gpu(capability: tuple[int, int] = (9, 0)) -> Iterator[Recorder]:
    """Stands in for a GPU. Its streams do nothing, and Triton's kernels are not run."""
    recorder = Recorder()

    def launcher(kernel: Any, _: object) -> Any:
        return lambda *args, **kwargs: recorder.launch(kernel, *args, **kwargs)

    stand_ins: dict[str, Any] = {
        name: mock.MagicMock() for name in ("Stream", "stream", "current_stream", "synchronize")
    }
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.multiple(torch.cuda, get_device_capability=lambda _: capability, **stand_ins)
        )
        stack.enter_context(mock.patch.object(KernelInterface, "__getitem__", launcher))
        stack.callback(is_hopper.cache_clear)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(recorder)
        yield recorder


def fake_scorer(config: LlamaConfig, dtype: torch.dtype, recorder: Recorder) -> TunedScorer:
    """The tuned path without its graphs, which would replay the same launches."""

    def vector(size: int) -> Tensor:
        return torch.empty(size, dtype=dtype, device=_DEVICE)

    def projection(outputs: int, inputs: int, bias: bool = False) -> Projection[Dense, Tensor]:
        matrix = Dense(vector(outputs * inputs).view(outputs, inputs))
        return Projection(matrix, vector(outputs) if bias else None)

    width, size, norm = config.width, config.head_size, vector(config.width)
    qkv = projection((config.heads + 2 * config.kv_heads) * size, width, config.qkv_bias)
    mlp = projection(2 * config.mlp_width, width), projection(width, config.mlp_width)
    head_norm = vector(size) if config.head_norms else None
    output, head = projection(width, config.heads * size), projection(config.vocab, width).weights
    layers = [Layer(norm, qkv, head_norm, head_norm, w, output, norm, *mlp) for w in config.windows]
    kv = TorchKv(kv_samples(config, norm), 2000, own_stream=True)
    recorder.kv = kv.layers[0]
    model = TunedLlama(config, Weights(head, layers, norm, head), kv)
    store = kv.store(mock.Mock(config_sha256=""))
    return TunedScorer(model, True, "", "", None, config.vocab, config.context, store)


def count_round(config: LlamaConfig, rule: Rule) -> tuple[Counts, Counts]:
    """What drafting and then verifying one round of several streams takes."""
    profile: Any = {"seed": 1, "temperature_milli": 700, "top_p_milli": 950}
    contract: Any = {"rule": rule, "max_new": 100, "stop": [], "sampling": profile}
    judge = Judge(bytes(16), contract, [0], [], ProcessorChain({}, [0]))
    jobs = [Job(stream, CONTEXT, [0] * (DRAFT + 1), DRAFT + 1) for stream in range(STREAMS)]
    for job in jobs:
        job.coupling = judge.coupling(profile)
    with fake_gpu() as recorder:
        scorer = fake_scorer(config, torch.bfloat16, recorder)
        scorer.score([Job(job.sequence, 0, [0] * CONTEXT, 0) for job in jobs])
        recorder.take()
        scorer.score_drafting(jobs)
        drafting, logits = recorder.take(), scorer.score(jobs)
        for first in range(0, len(logits), DRAFT + 1):
            judge.judge(logits[first : first + DRAFT + 1], 1, [0] * DRAFT, None, profile)
        return drafting, recorder.take()


def figures() -> dict[str, float]:
    config = parse(LLAMA_8B)
    drafting, greedy = count_round(config, Rule.GREEDY)
    one_layer = replace(config, windows=config.windows[:1])
    _, shallow = count_round(one_layer, Rule.GREEDY)
    return {
        "kernels_per_layer": (greedy.kernels - shallow.kernels) / (len(config.windows) - 1),
        "kernels_per_pass": greedy.kernels,
        "kv_bytes_copied": greedy.kv_bytes_copied + drafting.kv_bytes_copied,
        "fetches_per_round": greedy.fetches,
        "fetches_per_round_rule_192": count_round(one_layer, Rule.COUPLED)[1].fetches,
        "fetches_per_draft": drafting.fetches,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json, found = parser.parse_args().json, figures()
    print(json.dumps(found) if as_json else "\n".join(f"{k}: {v:g}" for k, v in found.items()))


if __name__ == "__main__":
    main()
