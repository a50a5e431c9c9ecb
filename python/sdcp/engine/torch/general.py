"""The general path: any causal model of transformers whose tokens mix only in attention.

All jobs go in as one packed sequence, and a registered attention function keeps them apart.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from sdcp._native import kernels
from sdcp.engine.base import EngineOptions, Logits, UnsupportedModel
from sdcp.engine.cpu import describe_rounding, describe_weights
from sdcp.engine.llama.config import ATTENTION_KINDS
from sdcp.engine.paging import PagedJob, PagedScorer
from sdcp.engine.spec import NotGenerative
from sdcp.engine.torch.attention import Batch, LayerKv
from sdcp.engine.torch.compute import describe_precision, inference, torch_dtype
from sdcp.engine.torch.kv import TorchKv, kv_budget
from sdcp.engine.torch.logits import deliver
from sdcp.engine.torch.packed_modules import pack_model
from sdcp.models.checkpoint import Checkpoint
from sdcp.models.context import context_of

ATTENTION = "sdcp_ragged"
# Any other tensor that reaches attention would change its result in a way we do not know.
KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}
PROBE_TOKENS = 8
PROBE_SLOTS = 2 * kernels.BLOCK_TOKENS


def load(
    checkpoint: Checkpoint, options: EngineOptions, device: str, cpu: kernels.Cpu | None
) -> PagedScorer:
    """Loads a model with transformers. With `cpu`, its linear layers run on the CPU kernels."""
    with _explained(checkpoint):
        loader, context = _examine(checkpoint)
        context = min(context, options.max_model_len or context)
        model = _Model(_load_model(loader, checkpoint, options, device, cpu), device, cpu)
        vocab = model.probe()
        kv = model.allocate(options, context)
    if cpu:
        precision = f"{describe_weights(checkpoint, options.dtype)}/{describe_rounding(cpu)}"
    else:
        precision = describe_precision(kv.layers[0].keys.dtype, device)
    weights = precision if cpu else kv.layers[0].keys.dtype
    store = kv.store(checkpoint, weights=weights, transformers=transformers.__version__)

    def forward(jobs: Sequence[PagedJob]) -> Logits:
        return deliver(model.forward(jobs), options.device_logits and not cpu)

    return PagedScorer("general", precision, forward, vocab, context, store)


def check(checkpoint: Checkpoint, options: EngineOptions) -> None:
    """Raises UnsupportedModel for what transformers can tell from the configuration alone."""
    with _explained(checkpoint):
        if options.max_model_len > (context := _examine(checkpoint)[1]):
            raise UnsupportedModel(
                f"max_model_len is {options.max_model_len}, but the built-in engine gives its "
                f"logits for only {context} tokens"
            )


@contextmanager
def _explained(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except Exception as error:  # transformers has no one type for a model that it cannot run
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        kind = NotGenerative if isinstance(error, NotGenerative) else UnsupportedModel
        raise kind(f"cannot score {checkpoint.folder}: {cause}") from error


def _examine(checkpoint: Checkpoint) -> tuple[Any, int]:
    """The class of transformers that loads the model, and its context. This needs no weights."""
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    kind, family = type(config), config.model_type
    if config.is_encoder_decoder:
        raise NotGenerative(f"{family} is an encoder-decoder model")
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0):
        raise NotGenerative(f"{family} is an encoder, whose attention is not causal")
    if kind in (classes := transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        loader = transformers.AutoModelForCausalLM
    elif kind in (classes := transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        loader = transformers.AutoModelForImageTextToText
    else:
        refusal = UnsupportedModel if config.get_text_config() is not config else NotGenerative
        raise refusal(f"transformers has no causal language model of the type {family}")
    model, text = classes[kind], config.get_text_config()
    for each in (model, transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), model)):
        if not each.is_backend_compatible():
            raise UnsupportedModel(f"{each.__name__} does not let its attention be replaced")
    return loader, _context(text)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers. Those of its warnings that matter are raised here as errors."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _load_model(
    loader: Any,
    checkpoint: Checkpoint,
    options: EngineOptions,
    device: str,
    cpu: kernels.Cpu | None,
) -> Any:
    stored = checkpoint.dtype
    model, report = loader.from_pretrained(
        checkpoint.folder,
        dtype=getattr(torch, stored) if cpu else torch_dtype(options.dtype, stored, device),
        device_map=None if device == "cpu" else device,  # not through the host's memory
        attn_implementation="eager",
        trust_remote_code=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise UnsupportedModel(f"it lacks the weights {min(report['missing_keys'])}")
    model.requires_grad_(False)
    for module in model.modules():
        # Llama 4 would scale a query by its row in the batch. Within our context the scale is 1.
        if hasattr(module, "attn_temperature_tuning"):
            module.attn_temperature_tuning = False
    if cpu:
        pack_model(model, cpu, options.dtype)
    return model


def _context(config: Any) -> int:
    """The longest context in which our attention gives the model's own logits."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if unknown := kinds - ATTENTION_KINDS:
        raise UnsupportedModel(f"its {min(unknown)} layers have a state that cannot be rolled back")
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise NotGenerative("its attention is not causal")
    limits = [getattr(config, "max_position_embeddings", None)]
    if not limits[0]:
        raise UnsupportedModel("its configuration gives no context length")
    if hasattr(type(config), "rope_parameters"):  # other models ignore a scaling
        limits = [context_of(config.to_dict()) or limits[0]]
    if "chunked_attention" in kinds:
        limits.append(config.attention_chunk_size)
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale - 1)
    if config.model_type == "moshi":  # Its cache has a window, and its mask has none.
        limits.append(config.sliding_window)
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        # Beyond this, LongRoPE changes the frequencies of all positions, cached ones included.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
    return int(min(limit for limit in limits if limit))


def _window(module: Any, arguments: dict[str, Any]) -> int | None:
    """A layer's sliding window. Some models put it only in the mask, which we are not given."""
    window: int | None = arguments.get("sliding_window")
    config = getattr(module, "config", None)
    # A key that the configuration's class does not declare is one that the model ignores.
    if "sliding_window" not in arguments and hasattr(type(config), "sliding_window"):
        kinds = getattr(config, "layer_types", None)
        if not kinds or kinds[module.layer_idx] == "sliding_attention":
            window = getattr(config, "sliding_window", None)
    return window


class _Pass:
    """Gives each attention call of one forward pass the KV of its place in the order of calls."""

    def __init__(self, batch: Batch, kv: list[LayerKv]) -> None:
        self.batch = batch
        self._kv = kv
        self._calls = 0

    def store(self, key: Tensor, value: Tensor) -> LayerKv:
        if self._calls == len(self._kv):  # only the probe finds a new layer
            sides = (side.new_empty(PROBE_SLOTS, *side.shape[1:]) for side in (key, value))
            self._kv.append(LayerKv(*sides))
        kv = self._kv[self._calls]
        self._calls += 1
        self.batch.store(kv, key, value)
        return kv


# Not a keyword argument, because some models (Nemotron) hand none on to their attention.
_PASS: ContextVar[_Pass] = ContextVar("pass")


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Our attention function: from [1, heads, tokens, size] to [1, tokens, heads, size]."""
    extra = {name for name, each in arguments.items() if isinstance(each, Tensor)} - KNOWN_TENSORS
    if extra or attention_mask is not None:
        raise UnsupportedModel(f"its attention needs {min(extra, default='a mask of its own')}")
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    current = _PASS.get()
    out = current.batch.attend(
        current.store(key, value),
        query,
        arguments.get("scaling") or query.shape[-1] ** -0.5,
        _window(module, arguments),
        arguments.get("softcap"),
        arguments.get("s_aux"),
    )
    return out[None], None


transformers.AttentionInterface.register(ATTENTION, _attention)


class _Model:
    def __init__(self, model: Any, device: str, cpu: kernels.Cpu | None) -> None:
        self._model = model
        self._device = device
        self._cpu = cpu
        self._kv: list[LayerKv] = []

    def allocate(self, options: EngineOptions, context: int) -> TorchKv:
        kv = TorchKv(self._kv, kv_budget(options, context, self._kv, self._device))
        self._kv = kv.layers
        return kv

    def probe(self) -> int:
        """Switches to our attention if that reproduces a plain pass. Returns the vocabulary's size.

        The tokens arrive in two passes, behind another sequence, so a model fails if it ignores
        position ids or mixes tokens anywhere but in attention.
        """
        vocab = self._model.config.get_text_config().vocab_size
        tokens = [(31 * index + 11) % vocab for index in range(PROBE_TOKENS)]
        half = PROBE_TOKENS // 2
        with inference(self._cpu):
            plain = self._model(torch.tensor([tokens], device=self._device), use_cache=False).logits
            expected = plain[0, half:].float().cpu().numpy()
        self._model.set_attn_implementation(ATTENTION)
        self.forward([PagedJob([0], 0, tokens[-3:], 0), PagedJob([1], 0, tokens[:half], 1)])
        jobs = [PagedJob([0], 3, tokens[:2], 0), PagedJob([1], half, tokens[half:], half)]
        ours = self.forward(jobs).float().cpu().numpy()
        # The median spares a row in which rounding chose another expert.
        error = np.median((ours - expected).std(axis=1) / expected.std(axis=1))
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.15
        if not (self._kv and error < tolerance):
            raise UnsupportedModel("it gives other logits in a ragged batch than alone")
        return int(ours.shape[1])

    def forward(self, jobs: Sequence[PagedJob]) -> Tensor:
        with inference(self._cpu):
            batch = Batch(jobs, self._device)
            token = _PASS.set(_Pass(batch, self._kv))
            try:
                logits: Tensor = self._model(
                    input_ids=batch.tokens[None],
                    position_ids=batch.positions[None],
                    logits_to_keep=batch.wanted,
                    use_cache=False,
                ).logits
            finally:
                _PASS.reset(token)
            return logits[0]
