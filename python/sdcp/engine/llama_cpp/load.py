"""Loads a GGUF file into llama.cpp, and sizes its KV."""

import argparse
import os
from typing import Any

from sdcp import llama_library
from sdcp._native import kernels
from sdcp.engine.base import Job, UnsupportedModel
from sdcp.engine.llama_cpp import arguments
from sdcp.engine.llama_cpp.context import Context, Model
from sdcp.engine.llama_cpp.scorer import BLOCK_TOKENS, LlamaScorer, has_twins, on_llama_thread
from sdcp.engine.llama_cpp.shared_kv import SharingScorer
from sdcp.engine.paging import host_kv_bytes
from sdcp.engine.spec import DEFAULT_MAX_DRAFT, EngineSpec
from sdcp.models import Checkpoint

_RECURRENT_SEQUENCES = 4  # each has a state, and a snapshot of it for every token of a draft
# llama.cpp commits all of its KV at the start, so by default it gets no more than this.
_MOST_CELLS, _MOST_CONTEXTS, _LEAST_CELLS = 32768, 2, 4096


@on_llama_thread
def load(spec: EngineSpec) -> LlamaScorer:
    c, args, file = (
        llama_library.bindings(),
        arguments.parse(spec.options, spec.args),
        spec.card.folder,
    )
    has_gpu = c.llama_supports_gpu_offload()
    if not has_gpu and (spec.options.device.startswith("cuda") or args.n_gpu_layers > 0):
        raise UnsupportedModel("llama.cpp finds no GPU; install a build of it for your back end")
    # Its first back end is the GPU's, as in "CUDA : ARCHS = 890 | CPU : AVX2 = 1".
    backend = c.llama_print_system_info().decode().partition(":")[0].strip().lower()
    device = backend if has_gpu and args.n_gpu_layers else "cpu"
    if args.n_gpu_layers > 0:
        device += f" for {args.n_gpu_layers} layers"
    try:
        first_part = Checkpoint(file).weight_files[0]
        model = Model(os.fsencode(first_part), arguments.model_params(c, args))
        for adapter in spec.card.adapters:
            file = adapter.path
            model.add_adapter(adapter.model, os.fsencode(file))
        file = spec.card.folder
        return _scorer(c, model, spec, args, device)
    except UnsupportedModel as error:
        raise UnsupportedModel(f"llama.cpp cannot load {file}: {error}") from None


def _scorer(
    c: Any, model: Model, spec: EngineSpec, args: argparse.Namespace, device: str
) -> LlamaScorer:
    params = arguments.context_params(c, args, kernels.Cpu(spec.options.threads).threads)
    first_bytes, token_bytes = _measure(model, params)
    whole = _context(model, spec, args)
    longest = min(whole, spec.options.max_model_len or whole)
    # As much again may lie on the host, in blocks that no sequence holds.
    fitting = int(host_kv_bytes(spec.options) / 2 / max(1, token_bytes))
    wanted = min(max(_MOST_CONTEXTS * longest, _LEAST_CELLS), _MOST_CELLS)
    wanted = max(wanted, longest if spec.options.max_model_len else 0)
    params.n_ctx = args.ctx_size or max(BLOCK_TOKENS, min(fitting, wanted))
    sequences = args.parallel or (
        _RECURRENT_SEQUENCES if model.is_recurrent else arguments.MOST_SEQUENCES
    )
    shares_kv = not (model.is_recurrent or model.window)
    params.n_seq_max = 2 * sequences if has_twins(model) else sequences + shares_kv
    params.n_batch = max(params.n_batch, params.n_seq_max)
    if model.is_recurrent and not (spec.is_drafter or model.window):
        params.n_rs_seq = spec.max_draft or DEFAULT_MAX_DRAFT
    context = Context(model, params)
    about = f"llama.cpp {c.__version__}", device, f"llama.cpp {device} {arguments.describe(args)}"
    if not shares_kv:
        return LlamaScorer(context, sequences, longest, spec.is_drafter, *about)
    block_bytes = first_bytes + (BLOCK_TOKENS - 1) * token_bytes
    return SharingScorer(context, sequences, longest, block_bytes, *about)


def _context(model: Model, spec: EngineSpec, args: argparse.Namespace) -> int:
    """The model's context, as the arguments scale it or else as its file does."""
    if args.rope_freq_scale or args.rope_scaling == "none":
        return round(model.context / (args.rope_freq_scale or 1))
    return max(model.context, Checkpoint(spec.card.folder).context or 0)


def _measure(model: Model, params: Any) -> tuple[int, int]:
    """The bytes of a sequence's state with one token, and those that each further token adds."""
    small = type(params).from_buffer_copy(params)
    small.n_ctx = small.n_batch = small.n_ubatch = BLOCK_TOKENS
    context, sizes = Context(model, small), []
    for position in range(2):
        context.forward([Job(0, position, [0], 1)], None)
        sizes.append(len(context.save(0)))
    context.close()
    return sizes[0], sizes[1] - sizes[0]
