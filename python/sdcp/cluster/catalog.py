"""Finds a cluster's models and checks that they fit together. These calls block."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sdcp.config.settings import SUFFIX, Settings
from sdcp.drafter.proposers.remote.address import is_url
from sdcp.frontend.completion import ServedModel
from sdcp.models import Checkpoint, ModelCard, ModelError, Tokenizer, locate
from sdcp.router.request import Target

Progress = Callable[[str], None]

_ASSUMED_CONTEXT = 1 << 17  # where the configuration is silent; the verifier knows better


@dataclass(frozen=True)
class Catalog:
    """The models of a cluster, found and checked."""

    model: ServedModel
    cards: dict[str, ModelCard]  # the target and each draft model, by the name that was given


def served_model(settings: Settings) -> ServedModel:
    """The target as the router and the API see it. This needs no weights."""
    folder = locate(settings.target_model, weights=False)
    checkpoint, tokenizer = Checkpoint(folder), Tokenizer.load(folder)
    vocab, context = checkpoint.vocab or tokenizer.size, checkpoint.context or _ASSUMED_CONTEXT
    target = Target(settings.target_name, tokenizer.digest, vocab, context, settings.target_weights)
    return ServedModel(target, tokenizer)


def check_drafts(settings: Settings, model: ServedModel) -> None:
    for name in _draft_models(settings):
        if Tokenizer.load(locate(name, weights=False)).digest != model.target.tokenizer:
            raise ModelError(
                f"the draft model {name} and the target {settings.target_model} have different "
                f"tokenizers; use a draft model of the target's family, or {SUFFIX}"
            )


def gather(settings: Settings, progress: Progress, model: ServedModel | None = None) -> Catalog:
    """Finds and hashes every model. Weights come last, so that a mistake costs no gigabytes."""
    model = model or served_model(settings)
    check_drafts(settings, model)
    cards = {}
    for name in dict.fromkeys((settings.target_model, *_draft_models(settings))):
        progress(f"preparing {name}")
        folder = locate(name)
        cards[name] = ModelCard(name, folder, Checkpoint(folder).digest(), model.target.tokenizer)
    weights = cards[settings.target_model].weights
    if settings.target_weights not in (None, weights):
        raise ModelError(f"{settings.target_model} has digest {weights.hex()}, not target_weights")
    return Catalog(replace(model, target=replace(model.target, weights=weights)), cards)


def _draft_models(settings: Settings) -> list[str]:
    return [name for name in dict.fromkeys(settings.drafts) if name != SUFFIX and not is_url(name)]
