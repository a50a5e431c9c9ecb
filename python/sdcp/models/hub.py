"""Finds a model by its name, and downloads what is missing from the Hugging Face hub.

The hub's client and the gguf package are slow to import, so each is imported where it is needed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from sdcp.errors import ModelError, one_line
from sdcp.models.checkpoint import Checkpoint
from sdcp.models.folder import CONFIG, FolderReader, head_method
from sdcp.models.gguf_names import models_among

_LISTING_TIMEOUT_S = 30


def locate(name: str | Path, weights: bool = True) -> Path:
    """A model's folder or GGUF file, given that or `OWNER/REPO[:TAG]` on the hub.

    A complete cached copy is used as is. Without `weights`, what is returned may lack them.
    """
    name = str(name)
    if (path := _local(name, "model")) is not None:
        Checkpoint(path).check(weights)
        return path.absolute()
    repo, _, tag = name.partition(":")
    with _explained(f"model {name}"):
        return _cached(repo, tag, weights) or _download(repo, tag, weights)


def locate_files(name: str, files: Sequence[str], kind: str) -> Path:
    """The folder with these files, given that or `OWNER/REPO`. `kind` says what they make up."""
    if (folder := _local(name, kind)) is not None:
        if missing := [file for file in files if not (folder / file).is_file()]:
            raise ModelError(f"{kind} {name}: it has no {missing[0]}")
        return folder.absolute()
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _explained(f"{kind} {name}"):
        cached = [try_to_load_from_cache(name, file) for file in files]
        if all(isinstance(each, str) for each in cached):
            return Path(str(cached[0])).parent
        return [Path(hf_hub_download(name, file)) for file in files][-1].parent


def _local(name: str, kind: str) -> Path | None:
    """The path that a name stands for, or None if it can only be a name on the hub."""
    if not name:
        raise ModelError(f"the {kind}'s name is empty")
    try:
        path = Path(name).expanduser()
        exists = path.exists()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"{kind} {name}: {one_line(error)}") from None
    if exists or name.endswith(".gguf"):
        return path
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ModelError(f"{kind} {name}: no such folder or file")
    return None


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Turns any failure to get something from the hub into a ModelError with the cause."""
    from huggingface_hub import errors

    try:
        yield
        return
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
    raise ModelError(f"{what}: {cause}")


def _cached(repo: str, tag: str, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = None if tag else try_to_load_from_cache(repo, CONFIG)
    if isinstance(config, str):
        cached = Checkpoint(Path(config).parent)
        with suppress(ModelError):
            if cached.has_tokenizer or head_method(cached.config):
                cached.check(weights)
                return cached.folder
    from sdcp.models.gguf import hub as gguf

    return gguf.cached(repo, tag, weights)


def _download(repo: str, tag: str, weights: bool) -> Path:
    from huggingface_hub import HfApi

    from sdcp.models.gguf import hub as gguf

    hub = HfApi()
    try:
        listing = hub.model_info(repo, timeout=_LISTING_TIMEOUT_S)
    except Exception:
        if found := gguf.any_cached(repo, tag, weights):
            return found
        raise
    offered = {file.rfilename for file in listing.siblings or ()}
    if tag or (models_among(offered) and not FolderReader.is_among(offered)):
        return gguf.download(repo, tag, listing.sha or "", offered, weights)
    return FolderReader.download(
        offered, lambda file: Path(hub.hf_hub_download(repo, file)), weights
    )
