"""Finds a cluster's models and checks that they fit together. These calls block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from sdcp.cluster.engine_choice import choose
from sdcp.cluster.sampling_defaults import announce, defaults_of
from sdcp.cluster.template_file import tokenizer_with
from sdcp.config.settings import DEFAULT_TARGET, SUFFIX, Settings
from sdcp.drafter.proposers.remote.address import is_url
from sdcp.frontend.completion import ServedModel
from sdcp.models import Checkpoint, ModelCard, ModelError, Tokenizer, locate
from sdcp.models.adapters import describe_adapter, locate_adapter
from sdcp.models.heads import MTP, check_head, describe_head, is_head
from sdcp.models.hub import find_commit
from sdcp.models.vocabularies import first_difference
from sdcp.router.registry import CappedTarget
from sdcp.router.request import Target

Progress = Callable[[str], None]

_ASSUMED_CONTEXT = 1 << 17  # where the configuration is silent; the verifier knows better


@dataclass(frozen=True)
class Catalog:
    """The models of a cluster, found and checked."""

    settings: Settings  # as `pinned` gives them
    model: ServedModel
    cards: dict[str, ModelCard]  # the target and each draft model, by the name that was given
    head: str | None = None  # the draft that runs in the verifiers, and needs no drafter


def pinned(settings: Settings, weights: bool = True) -> Settings:
    """The settings of one target, with a commit as their revision if it is on the hub.

    Whatever is then read, in any process, is of that commit. `weights`: they will be needed too.
    """
    own = settings.own_target()
    own = replace(own, adapters=settings.adapters)  # those in `targets` may be only names
    return replace(own, revision=find_commit(own.target_model, weights, own.revision))


def find(name: str, settings: Settings, weights: bool = False) -> Path:
    """The folder or file of the target or a draft model. Only the target has a revision."""
    is_target = name == (settings.target or DEFAULT_TARGET)
    return locate(name, weights, settings.revision if is_target else None)


def served_model(settings: Settings) -> ServedModel:
    """The target as the router and the API see it. This needs no weights."""
    settings = settings.own_target()
    checkpoint = Checkpoint(find(settings.target_model, settings))
    _check_length(settings, checkpoint)
    tokenizer = tokenizer_with(
        checkpoint.folder, settings.chat_template, settings.special_tokens_in_text
    )
    vocab = checkpoint.vocab or tokenizer.size
    context = settings.max_model_len or checkpoint.context or _ASSUMED_CONTEXT
    kind = CappedTarget if settings.max_model_len else Target
    return ServedModel(
        kind(settings.target_name, tokenizer.digest, vocab, context, settings.target_weights),
        tokenizer,
        defaults=defaults_of(checkpoint) if settings.generation_config == "auto" else {},
        inline_reasoning=settings.reasoning == "inline",
    )


def announce_defaults(settings: Settings) -> None:
    """Logs which of a target's sampling defaults a server applies."""
    checkpoint = Checkpoint(find(settings.target_model, settings))
    announce(settings.target_name, checkpoint, settings.generation_config == "auto")


def with_adapters(settings: Settings, model: ServedModel) -> list[ServedModel]:
    """A target, and then each of its adapters as a model of its own."""
    adapted = replace(model.target, weights=None, base=model.target)
    names = settings.adapter_sources
    return [model, *(replace(model, target=replace(adapted, name=name)) for name in names)]


def check_drafts(settings: Settings, target: Tokenizer, head: str | None = None) -> None:
    """Refuses a draft model whose vocabulary differs from the target's beyond added tokens."""
    for name in draft_models(settings, head):
        draft = Tokenizer.load(find(name, settings))
        if (token := first_difference(target, draft)) is not None:
            raise ModelError(
                f"the draft model {name} and the target {settings.target_model} have different "
                f"tokenizers: token {token} is {draft.pieces[token]!r:.80} in the first and "
                f"{target.pieces[token]!r:.80} in the second; use a draft model of the target's "
                f"family, or {SUFFIX}"
            )


def target_card(settings: Settings, tokenizer: bytes | None = None) -> ModelCard:
    """Finds and hashes the target with its adapters and head, once an engine is found for them."""
    settings = pinned(settings)
    head = settings.head or (MTP if MTP in settings.draft else None)
    paths = _check_target(settings, head)
    card = _card(settings.target_model, settings, tokenizer)
    adapters = tuple(describe_adapter(name, path, card.weights) for name, path in paths.items())
    return replace(
        card, adapters=adapters, head=describe_head(head, card.weights) if head else None
    )


def draft_card(name: str, settings: Settings, tokenizer: bytes | None = None) -> ModelCard:
    """Finds and hashes a draft model, once an engine is found for it.

    `tokenizer` is that of a target which it has been checked against, and stands for its own.
    """
    _check_draft(name, settings)
    return _card(name, settings, tokenizer)


def gather(settings: Settings, progress: Progress, model: ServedModel | None = None) -> Catalog:
    """Finds and hashes every model. Weights come last, so that a mistake costs no gigabytes."""
    asked, settings = settings.revision, pinned(settings)
    if model is None or settings.revision != asked:  # it could be of another commit
        model = served_model(settings)
    if settings.target_name in settings.adapter_sources:
        raise ModelError(f"two targets are called {settings.target_name}; rename the adapter")
    others = (name for name in draft_models(settings) if name != settings.target_model)
    heads = {*filter(is_head, others), *filter(None, [settings.head])}
    if len(heads) > 1:
        raise ModelError(f"a verifier runs one prediction head, not {' and '.join(sorted(heads))}")
    head = min(heads, default=None)
    check_drafts(settings, model.tokenizer, head)
    for name in draft_models(settings, head):
        _check_draft(name, settings)
    progress(f"preparing {settings.target_model}")
    target = target_card(replace(settings, head=head), model.target.tokenizer)
    if settings.target_weights not in (None, target.weights):
        digest = target.weights.hex()
        raise ModelError(f"{settings.target_model} has digest {digest}, not target_weights")
    cards = {settings.target_model: target}
    for name in draft_models(settings, head):
        if name not in cards:
            progress(f"preparing {name}")
            cards[name] = _card(name, settings, model.target.tokenizer)
    model = replace(model, target=replace(model.target, weights=target.weights))
    return Catalog(settings, model, cards, head)


def _card(name: str, settings: Settings, tokenizer: bytes | None) -> ModelCard:
    folder = find(name, settings, weights=True)
    tokenizer = tokenizer or Tokenizer.load(folder).digest
    return ModelCard(name, folder, Checkpoint(folder).digest(), tokenizer)


def _check_length(settings: Settings, checkpoint: Checkpoint) -> None:
    asked, context = settings.max_model_len, checkpoint.context
    if asked and context and asked > context:
        raise ModelError(
            f"max_model_len is {asked}, but the context of {settings.target_model} is only "
            f"{context} tokens"
        )


def _check_target(settings: Settings, head: str | None) -> dict[str, Path]:
    """Refuses a target that no engine takes as it is asked for. Returns its adapters, by name."""
    checkpoint = Checkpoint(find(settings.target_model, settings))
    _check_length(settings, checkpoint)
    if head is not None:
        check_head(head, checkpoint)
    engine = replace(settings.engine, max_model_len=settings.max_model_len or 0)
    choose(checkpoint, engine, bool(settings.adapters), head is not None)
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
    choose(Checkpoint(find(name, settings)), settings.draft_engine)


def draft_models(settings: Settings, head: str | None = None) -> list[str]:
    """The drafts that name a checkpoint, other than `head`."""
    names = dict.fromkeys(settings.drafts)
    return [name for name in names if name not in (SUFFIX, head) and not is_url(name)]
