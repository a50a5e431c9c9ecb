"""Finds a cluster's models and checks that they fit together. These calls block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from sdcp.cluster.engine_choice import choose
from sdcp.config.settings import SUFFIX, Settings
from sdcp.drafter.proposers.remote.address import is_url
from sdcp.frontend.completion import ServedModel
from sdcp.models import Checkpoint, ModelCard, ModelError, Tokenizer, describe, locate
from sdcp.models.adapters import describe_adapter, locate_adapter
from sdcp.models.heads import MTP, check_head, describe_head, is_head
from sdcp.router.request import Target

Progress = Callable[[str], None]

_ASSUMED_CONTEXT = 1 << 17  # where the configuration is silent; the verifier knows better


@dataclass(frozen=True)
class Catalog:
    """The models of a cluster, found and checked."""

    model: ServedModel
    cards: dict[str, ModelCard]  # the target and each draft model, by the name that was given
    head: str | None = None  # the draft that runs in the verifiers, and needs no drafter


def served_model(settings: Settings) -> ServedModel:
    """The target as the router and the API see it. This needs no weights."""
    folder = locate(settings.target_model, weights=False)
    checkpoint, tokenizer = Checkpoint(folder), Tokenizer.load(folder)
    vocab, context = checkpoint.vocab or tokenizer.size, checkpoint.context or _ASSUMED_CONTEXT
    target = Target(settings.target_name, tokenizer.digest, vocab, context, settings.target_weights)
    return ServedModel(target, tokenizer)


def with_adapters(settings: Settings, model: ServedModel) -> list[ServedModel]:
    """A target, and then each of its adapters as a model of its own."""
    adapted = replace(model.target, weights=None, base=model.target)
    names = settings.adapter_sources
    return [model, *(replace(model, target=replace(adapted, name=name)) for name in names)]


def check_drafts(settings: Settings, model: ServedModel, head: str | None = None) -> None:
    for name in _draft_models(settings, head):
        if Tokenizer.load(locate(name, weights=False)).digest != model.target.tokenizer:
            raise ModelError(
                f"the draft model {name} and the target {settings.target_model} have different "
                f"tokenizers; use a draft model of the target's family, or {SUFFIX}"
            )


def target_card(settings: Settings, tokenizer: bytes | None = None) -> ModelCard:
    """Finds and hashes the target with its adapters and head, once an engine is found for them."""
    head = settings.head or (MTP if MTP in settings.draft else None)
    paths = _check_target(settings, head)
    card = _card(settings.target_model, tokenizer)
    adapters = tuple(describe_adapter(name, path, card.weights) for name, path in paths.items())
    return replace(
        card, adapters=adapters, head=describe_head(head, card.weights) if head else None
    )


def draft_card(name: str, settings: Settings) -> ModelCard:
    """Finds and hashes a draft model, once an engine is found for it."""
    _check_draft(name, settings)
    return describe(name)


def gather(settings: Settings, progress: Progress, model: ServedModel | None = None) -> Catalog:
    """Finds and hashes every model. Weights come last, so that a mistake costs no gigabytes."""
    model = model or served_model(settings)
    if settings.target_name in settings.adapter_sources:
        raise ModelError(f"two targets are called {settings.target_name}; rename the adapter")
    heads = {*filter(is_head, _draft_models(settings)), *filter(None, [settings.head])}
    if len(heads) > 1:
        raise ModelError(f"a verifier runs one prediction head, not {' and '.join(sorted(heads))}")
    head = min(heads, default=None)
    check_drafts(settings, model, head)
    for name in _draft_models(settings, head):
        _check_draft(name, settings)
    progress(f"preparing {settings.target_model}")
    target = target_card(replace(settings, head=head), model.target.tokenizer)
    if settings.target_weights not in (None, target.weights):
        digest = target.weights.hex()
        raise ModelError(f"{settings.target_model} has digest {digest}, not target_weights")
    cards = {settings.target_model: target}
    for name in _draft_models(settings, head):
        if name not in cards:
            progress(f"preparing {name}")
            cards[name] = _card(name, model.target.tokenizer)
    return Catalog(
        replace(model, target=replace(model.target, weights=target.weights)), cards, head
    )


def _card(name: str, tokenizer: bytes | None) -> ModelCard:
    if tokenizer is None:
        return describe(name)
    folder = locate(name)
    return ModelCard(name, folder, Checkpoint(folder).digest(), tokenizer)


def _check_target(settings: Settings, head: str | None) -> dict[str, Path]:
    """Refuses a target that no engine takes as it is asked for. Returns its adapters, by name."""
    checkpoint = Checkpoint(locate(settings.target_model, weights=False))
    if head is not None:
        check_head(head, checkpoint)
    choose(checkpoint, settings.engine, bool(settings.adapters), head is not None)
    paths = {}
    for name, source in settings.adapter_sources.items():
        if not source:
            raise ModelError(f"a verifier needs the adapter {name} as {name}=ADAPTER")
        paths[name] = locate_adapter(source)
        if paths[name].is_dir() == checkpoint.is_gguf:
            wanted = "a GGUF file" if checkpoint.is_gguf else "a PEFT folder"
            raise ModelError(f"the adapter {source} must be {wanted}, to suit its target's format")
    return paths


def _check_draft(name: str, settings: Settings) -> None:
    choose(Checkpoint(locate(name, weights=False)), settings.draft_engine)


def _draft_models(settings: Settings, head: str | None = None) -> list[str]:
    names = dict.fromkeys(settings.drafts)
    return [name for name in names if name not in (SUFFIX, head) and not is_url(name)]
