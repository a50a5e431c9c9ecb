"""From a model's name to its folder, downloading what is missing."""

from contextlib import suppress
from pathlib import Path

from sdcp.models.folder import (
    CONFIG,
    WEIGHT_INDEX,
    WEIGHTS,
    ModelError,
    check,
    has_tokenizer,
    one_line,
    shard_names,
)

_OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_LISTING_TIMEOUT_S = 30


def locate(name: str | Path, weights: bool = True) -> Path:
    """The folder of a model, given that or its hub name. A complete cached copy is used as is."""
    name = str(name)
    if not name:
        raise ModelError("the model's name is empty")
    try:
        path = Path(name).expanduser()
        is_folder, exists = path.is_dir(), path.exists()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"model {name}: {one_line(error)}") from None
    if is_folder:
        check(path, weights)
        return path.absolute()
    if exists:
        raise ModelError(f"model {name} is a file; give the folder that holds {CONFIG}")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ModelError(f"model {name}: no such folder")
    return _from_hub(name, weights)


def _from_hub(name: str, weights: bool) -> Path:
    # The hub client is slow to import, and a folder does not need it.
    from huggingface_hub import errors

    try:
        return _cached(name, weights) or _download(name, weights)
    except ModelError as error:
        cause = str(error)
    except errors.HFValidationError:
        cause = "neither a folder nor a valid hub name"
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on the hub, then set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "no such folder, and no such model on the hub (a private one needs HF_TOKEN)"
    except errors.HfHubHTTPError as error:
        cause = f"no such folder, and the hub answered {error.response.status_code}"
    except errors.OfflineModeIsEnabled:
        cause = "there is no complete cached copy, and HF_HUB_OFFLINE is set"
    except Exception as error:  # network errors belong to whichever HTTP library the hub uses
        cause = f"there is no complete cached copy, and the download failed ({one_line(error)})"
    raise ModelError(f"model {name}: {cause}")


def _cached(name: str, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, CONFIG)
    if isinstance(config, str) and has_tokenizer(folder := Path(config).parent):
        with suppress(ModelError):
            check(folder, weights)
            return folder
    return None


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import HfApi

    hub = HfApi()
    listing = hub.model_info(name, timeout=_LISTING_TIMEOUT_S)
    offered = {file.rfilename for file in listing.siblings or ()}
    vocabulary = ["tokenizer.json"] if "tokenizer.json" in offered else ["vocab.json", "merges.txt"]
    if CONFIG not in offered:
        raise ModelError(f"it has no {CONFIG}")
    if not offered.issuperset(vocabulary):
        raise ModelError("it has no tokenizer.json")
    if weights and offered.isdisjoint((WEIGHTS, WEIGHT_INDEX)):
        raise ModelError(f"it has no {WEIGHTS} or {WEIGHT_INDEX}; only safetensors is read")

    def fetch(file: str) -> Path:
        return Path(hub.hf_hub_download(name, file))

    # Optional files come first, so that an interrupted download never looks complete.
    for file in (*[file for file in _OPTIONAL if file in offered], *vocabulary):
        fetch(file)
    folder = fetch(CONFIG).parent
    if weights:
        for file in [WEIGHTS] if WEIGHTS in offered else shard_names(fetch(WEIGHT_INDEX)):
            fetch(file)
    check(folder, weights)
    return folder
