"""Finds a model's folder by its name, and downloads what is missing from the Hugging Face hub."""

from contextlib import suppress
from pathlib import Path

from sdcp.errors import ModelError, one_line
from sdcp.models.checkpoint import Checkpoint
from sdcp.models.folder import CONFIG, FolderReader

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
        Checkpoint(path).check(weights)
        return path.absolute()
    if exists or name.endswith(".gguf"):
        Checkpoint(path).check(weights)
        return path.absolute()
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
    if isinstance(config, str) and (cached := Checkpoint(Path(config).parent)).has_tokenizer:
        with suppress(ModelError):
            cached.check(weights)
            return cached.folder
    return None


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import HfApi

    hub = HfApi()
    listing = hub.model_info(name, timeout=_LISTING_TIMEOUT_S)
    offered = {file.rfilename for file in listing.siblings or ()}
    return FolderReader.download(
        offered, lambda file: Path(hub.hf_hub_download(name, file)), weights
    )
