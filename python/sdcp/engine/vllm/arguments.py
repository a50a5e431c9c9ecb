"""Makes vLLM's configuration from ours and from its own engine arguments."""

from typing import Any

from safetensors import SafetensorError, safe_open
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from sdcp.engine.base import UnsupportedModel
from sdcp.engine.paging import host_kv_bytes
from sdcp.engine.spec import DEFAULT_MAX_DRAFT, EngineSpec, RefusingParser, argv
from sdcp.engine.vllm import hosts, worker
from sdcp.models import Checkpoint
from sdcp.models.adapters import Adapter
from sdcp.models.context import context_of
from sdcp.models.heads import Head

_GPU_SHARE = 0.9
_LENGTH = "max_position_embeddings"
_HEAD_DRAFT = 3  # of a head that drafts token by token
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MOST_LORAS_IN_A_STEP = 8
_LEAST_STEP_TOKENS = 2048  # that vLLM has by default on any GPU
# Each needs a part of vLLM's own loop or sampler, or is ours to set. By the start of the name.
_REFUSED = (
    *("data_parallel", "kv_transfer", "kv_offloading", "ec_transfer", "scheduler_cls", "spec"),
    *("logits_processors", "async_scheduling", "worker_extension_cls", "enable_lora", "runner"),
    *("enable_chunked_prefill", "long_prefill_token_threshold", "skip_tokenizer_init"),
)


class _Parser(RefusingParser, FlexibleArgumentParser):  # type: ignore[misc]
    pass


def configure(spec: EngineSpec, in_process: bool) -> Any:
    """A `VllmConfig`. Unless `in_process` allows it, even a single rank gets a process."""
    parser = EngineArgs.add_cli_args(_Parser(prog="vLLM", add_help=False))
    parser.set_defaults(**_defaults(spec))
    plain, args = vars(parser.parse_args([])), parser.parse_args(argv(spec.args))
    for name, value in vars(args).items():
        if (name == "model" or name.startswith(_REFUSED)) and value != plain[name]:
            parser.error(f"--{name.replace('_', '-')} cannot be used with sdcp")
    if args.distributed_executor_backend not in (None, "uni", "mp"):
        parser.error("--distributed-executor-backend must be mp; span machines with --nnodes")
    ranks = args.tensor_parallel_size * args.pipeline_parallel_size
    if ranks > 1 or not in_process:
        args.distributed_executor_backend = "mp"
    hosts.choose_address(args.master_addr if args.nnodes > 1 else None)
    return EngineArgs.from_cli_args(args).create_engine_config(
        UsageContext.OPENAI_API_SERVER, headless=args.node_rank > 0
    )


def describe(config: Any) -> str:
    """Names what in a configuration decides the logits, and how they round."""
    model = config.model_config
    parts = [
        f"vllm {current_platform.device_type}",
        str(model.dtype).removeprefix("torch."),
        model.quantization,
        config.cache_config.cache_dtype != "auto" and f"kv={config.cache_config.cache_dtype}",
        f"overrides={model.hf_overrides}" if _changes_logits(model.hf_overrides) else None,
    ]
    return " ".join(filter(None, parts))


def _changes_logits(overrides: dict[str, Any]) -> bool:
    return any(
        _changes_logits(value) if isinstance(value, dict) else key != _LENGTH
        for key, value in overrides.items()
    )


def _stretching(checkpoint: Checkpoint) -> dict[str, Any]:
    """Overrides that give YaRN its longer context. vLLM takes the stated length to include it."""
    config = checkpoint.text_config
    if (context := context_of(config, ("yarn",))) == context_of(config, ()):
        return {}
    longer = {_LENGTH: context}
    return longer if config is checkpoint.config else {"text_config": longer}


def _defaults(spec: EngineSpec) -> dict[str, Any]:
    options, device = spec.options, current_platform.device_type
    if not device:
        raise UnsupportedModel("vLLM finds no device that it was built for")
    if options.device not in ("auto", device, f"{device}:0"):
        raise UnsupportedModel(f"vLLM runs on {device} here, not {options.device}")
    defaults: dict[str, Any] = {
        "model": str(spec.card.folder),
        "dtype": _dtype(spec),
        "tensor_parallel_size": options.tensor_parallel,
        "max_model_len": options.max_model_len or -1,  # -1: as much of the model's as KV holds
        "hf_overrides": _stretching(Checkpoint(spec.card.folder)),
        "worker_extension_cls": f"{worker.__name__}.{worker.Extension.__name__}",
        "async_scheduling": False,
        "enable_chunked_prefill": True,
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "generation_config": "vllm",
        "use_tqdm_on_load": False,
    }
    if device == "cpu":
        defaults["kv_cache_memory_bytes"] = int(host_kv_bytes(options))
    elif (others := spec.neighbours).weight_bytes:
        own = Checkpoint(spec.card.folder).weight_bytes / options.tensor_parallel
        total = current_platform.get_device_total_memory()
        defaults["gpu_memory_utilization"] = others.leave(own, _GPU_SHARE * total) / total
    if spec.is_drafter:
        return defaults | {"enable_prefix_caching": False, "disable_hybrid_kv_cache_manager": True}
    defaults["speculative_config"] = speculation = _speculation(spec.card.head, spec.max_draft)
    if adapters := spec.card.adapters:
        # With adapters, vLLM wants room in a step for a whole round of every sequence.
        defaults["max_num_seqs"] = _LEAST_STEP_TOKENS // (speculation["num_speculative_tokens"] + 1)
        rank = max(adapter.rank or 0 for adapter in adapters)
        defaults["enable_lora"] = True
        defaults["enable_lora_embedding_modules"] = any(map(_adapts_embeddings, adapters))
        defaults["max_lora_rank"] = min((r for r in _LORA_RANKS if r >= rank), default=rank)
        defaults["max_loras"] = min(len(adapters), _MOST_LORAS_IN_A_STEP)
        defaults["max_cpu_loras"] = len(adapters)
    return defaults


def _adapts_embeddings(adapter: Adapter) -> bool:
    """Whether it changes the input or output layer. vLLM skips such weights unless it is told."""
    try:
        with safe_open(adapter.path / "adapter_model.safetensors", framework="numpy") as file:
            names = file.keys()
    except (SafetensorError, OSError) as error:
        raise UnsupportedModel(f"cannot read the adapter {adapter.name}: {error}") from error
    return any("lm_head" in name or "embed" in name for name in names)


def _dtype(spec: EngineSpec) -> str:
    """The one that is asked for. Left to itself, vLLM would narrow a target of 32 bits."""
    if spec.options.dtype not in ("auto", "int8"):
        return spec.options.dtype
    checkpoint = Checkpoint(spec.card.folder)
    is_wide = checkpoint.dtype == "float32" and not checkpoint.is_quantised
    return "float32" if is_wide and not spec.is_drafter else "auto"


def _speculation(head: Head | None, max_draft: int | None) -> dict[str, Any]:
    """vLLM takes drafts only with a speculative method, which also fixes their greatest length."""
    if head is None:
        return {"method": worker.METHOD, "num_speculative_tokens": max_draft or DEFAULT_MAX_DRAFT}
    if head.folder is None:
        return {"method": head.method, "num_speculative_tokens": max_draft or _HEAD_DRAFT}
    block = Checkpoint(head.folder).config.get("block_size") if head.method == "dflash" else None
    length = max_draft or (block - 1 if block else _HEAD_DRAFT)
    return {"method": head.method, "model": str(head.folder), "num_speculative_tokens": length}
