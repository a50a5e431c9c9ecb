"""The engine arguments for llama.cpp. They are spelt as llama-server's are."""

import argparse
import ctypes
from collections.abc import Sequence
from typing import Any

from sdcp.engine.base import EngineOptions, UnsupportedModel
from sdcp.engine.spec import RefusingParser, argv

_KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
_BF16 = 30  # ggml's number for it, which the bindings lack
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
MOST_SEQUENCES = 128  # llama.cpp has 256 slots, and a sequence may take two
# They change the logits, beyond how those round.
_ROPE = ("rope_scaling", "rope_freq_base", "rope_freq_scale", "yarn_orig_ctx")


def parse(options: EngineOptions, given: Sequence[str]) -> argparse.Namespace:
    """Reads the arguments, with defaults that follow from the device. Raises UnsupportedModel."""
    if options.tensor_parallel > 1:
        raise UnsupportedModel("llama.cpp splits a model by --split-mode, not by tensor_parallel")
    if options.cuda_graphs or options.flex_attention:
        raise UnsupportedModel("cuda_graphs and flex_attention are for the built-in engine")
    gpu = options.device.partition(":")[2]
    parser = RefusingParser("llama.cpp", add_help=False, allow_abbrev=False)
    add = parser.add_argument
    layers = 0 if options.device == "cpu" else -1
    add("--n-gpu-layers", "--gpu-layers", "-ngl", type=_layers, default=layers)
    add(
        "--split-mode",
        "-sm",
        choices=("none", "layer", "row", "tensor"),
        default="none" if gpu else None,
    )
    add("--main-gpu", "-mg", type=_count, default=int(gpu or 0))
    add("--tensor-split", "-ts", type=_shares)
    add("--cache-type-k", "-ctk", choices=_KV_TYPES, default="f16")
    add("--cache-type-v", "-ctv", choices=_KV_TYPES, default="f16")
    add("--flash-attn", "-fa", choices=tuple(_FLASH_ATTENTION), default="auto")
    add("--ctx-size", "-c", type=_count, default=options.kv_tokens)
    add("--parallel", "-np", type=_count, default=0)
    add("--batch-size", "-b", type=_count, default=2048)
    add("--ubatch-size", "-ub", type=_count, default=512)
    add("--no-kv-offload", "-nkvo", action="store_true")
    add("--no-repack", "-nr", action="store_true")
    add("--no-mmap", action="store_true")
    add("--rope-scaling", choices=("none", "linear", "yarn"))
    add("--rope-freq-base", type=float)
    add("--rope-freq-scale", type=float)
    add("--yarn-orig-ctx", type=_count)
    args, unknown = parser.parse_known_args(argv(given))
    if unknown:
        known = ", ".join(f"--{name.replace('_', '-')}" for name in vars(args))
        parser.error(f"{unknown[0]} is none of {known}")
    if args.parallel > MOST_SEQUENCES:
        parser.error(f"--parallel is at most {MOST_SEQUENCES}")
    if not (args.batch_size and args.ubatch_size):
        parser.error("a batch needs at least 1 token")
    return args


def describe(args: argparse.Namespace) -> str:
    """Names the arguments that change what is computed."""
    rope = [f"{name}={value}" for name in _ROPE if (value := getattr(args, name)) is not None]
    return " ".join([f"kv={args.cache_type_k}/{args.cache_type_v}", f"fa={args.flash_attn}", *rope])


def model_params(c: Any, args: argparse.Namespace) -> Any:
    params = c.llama_model_default_params()
    params.n_gpu_layers, params.main_gpu = args.n_gpu_layers, args.main_gpu
    params.use_extra_bufts = not args.no_repack
    if args.split_mode:
        params.split_mode = getattr(c, f"LLAMA_SPLIT_MODE_{args.split_mode.upper()}")
    if args.tensor_split:
        params.tensor_split = (ctypes.c_float * c.llama_max_devices())(*args.tensor_split)
    if args.no_mmap:
        params.load_mode = c.LLAMA_LOAD_MODE_NONE
    return params


def context_params(c: Any, args: argparse.Namespace, threads: int) -> Any:
    params = c.llama_context_default_params()
    params.n_batch, params.n_ubatch = args.batch_size, args.ubatch_size
    params.n_threads = params.n_threads_batch = threads
    params.type_k, params.type_v = (
        _BF16 if name == "bf16" else getattr(c, f"GGML_TYPE_{name.upper()}")
        for name in (args.cache_type_k, args.cache_type_v)
    )
    params.flash_attn_type = _FLASH_ATTENTION[args.flash_attn]
    params.offload_kqv, params.op_offload = not args.no_kv_offload, args.n_gpu_layers != 0
    # All sequences draw on one pool of cells, and a window keeps what a rollback needs.
    params.kv_unified = params.swa_full = params.no_perf = True
    if args.rope_scaling:
        kind = f"LLAMA_ROPE_SCALING_TYPE_{args.rope_scaling.upper()}"
        params.rope_scaling_type = getattr(c, kind)
    for name in _ROPE[1:]:
        setattr(params, name, getattr(args, name) or 0)
    return params


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is no number from 0 to 2^31")
    return int(text)


def _layers(text: str) -> int:
    return -1 if text in ("all", "-1") else _count(text)


def _shares(text: str) -> list[float]:
    return [float(share) for share in text.split(",")]
