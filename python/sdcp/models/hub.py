"""Finds a model by its name, and downloads what is missing from the Hugging Face hub.

The hub's client and the gguf package are slow to import, so each is imported where it is needed.
"""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from sdcp.errors import ModelError, one_line
from sdcp.models.checkpoint import Checkpoint
from sdcp.models.folder import CONFIG, FolderReader, head_method
from sdcp.models.gguf_names import models_among
from sdcp.models.revisions import COMMIT, DEFAULT, REVISION, recall, remember

_LISTING_TIMEOUT_S = 30


def locate(name: str | Path, weights: bool = True, revision: str | None = None) -> Path:
    """A model's folder or GGUF file, given that or `OWNER/REPO[:TAG]` on the hub.

    All of its files are of one commit. A complete cached copy is used as is, but the hub is asked
    where a branch or tag in `revision` stands. Without `weights`, what is returned may lack them.
    """
    name = str(name)
    if (path := _local_model(name, revision)) is not None:
        Checkpoint(path).check(weights)
        return path.absolute()
    return _from_hub(name, revision, weights, weights)


def find_commit(name: str, weights: bool, revision: str | None) -> str | None:
    """The commit that `locate` would take now, or None for a local model. It fetches no weights."""
    if _local_model(name, revision) is not None:
        return None
    if revision is not None and COMMIT.fullmatch(revision):
        return revision
    path = _from_hub(name, revision, weights, False)
    snapshots = (each for each in (path, *path.parents) if each.parent.name == "snapshots")
    names = (*(each.name for each in snapshots), path.name.partition("-")[0])  # or a GGUF header
    return next(filter(COMMIT.fullmatch, names), None)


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
        snapshot = Path(hf_hub_download(name, files[0])).parent
        for file in files[1:]:
            hf_hub_download(name, file, revision=snapshot.name)
        return snapshot


def _local_model(name: str, revision: str | None) -> Path | None:
    path = _local(name, "model")
    if revision is not None and path is not None:
        raise ModelError(f"model {name} is local, and only a model on the hub has a revision")
    if revision is not None and not REVISION.fullmatch(revision):
        raise ModelError(f"model {name}: {revision[:80]!r} is no branch, tag or commit")
    return path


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


def _from_hub(name: str, revision: str | None, weights: bool, fetch_weights: bool) -> Path:
    """A cached copy that has the `weights` if they are wanted, or else a download."""
    from huggingface_hub import HfApi, errors
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    repo, _, tag = name.partition(":")
    with _explained(f"model {name}" + (f" at revision {revision}" if revision else "")):
        validate_repo_id(repo)
        can_move = revision is not None and not COMMIT.fullmatch(revision)
        if not can_move and (found := _cached(repo, tag, weights, revision)):
            return found
        try:
            listing = HfApi().model_info(repo, revision=revision, timeout=_LISTING_TIMEOUT_S)
        except errors.RevisionNotFoundError:
            raise ModelError("the hub has no such branch, tag or commit") from None
        except Exception:
            if found := _without_hub(repo, tag, weights, revision):
                return found
            raise
        if not COMMIT.fullmatch(commit := listing.sha or ""):
            raise ModelError(f"the hub gave {commit!r} for its commit")
        found = _cached(repo, tag, weights, commit) if can_move else None
        offered = {file.rfilename for file in listing.siblings or ()}
        if tag or (models_among(offered) and not FolderReader.is_among(offered)):
            from sdcp.models.gguf import hub as gguf

            found = found or gguf.download(repo, tag, commit, offered, fetch_weights, not revision)
        else:
            found = found or _download_folder(repo, commit, offered, fetch_weights)
        if can_move or (revision is None and found.is_dir()):
            remember(repo, revision or DEFAULT, commit)
        return found


def _cached(repo: str, tag: str, weights: bool, commit: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = None if tag else try_to_load_from_cache(repo, CONFIG, revision=commit)
    if isinstance(config, str):
        cached = Checkpoint(Path(config).parent)
        with suppress(ModelError):
            if cached.has_tokenizer or head_method(cached.config):
                cached.check(weights)
                return cached.folder
    from sdcp.models.gguf import hub as gguf

    return gguf.cached(repo, tag, weights, commit)


def _without_hub(repo: str, tag: str, weights: bool, revision: str | None) -> Path | None:
    """The best cached copy, for when the hub cannot be asked."""
    from sdcp.models.gguf import hub as gguf

    if revision is None:
        return gguf.any_cached(repo, tag, weights, None)
    if (commit := recall(repo, revision)) is None:
        return None
    return _cached(repo, tag, weights, commit) or gguf.any_cached(repo, tag, weights, commit)


def _download_folder(repo: str, commit: str, offered: Set[str], weights: bool) -> Path:
    from huggingface_hub import hf_hub_download

    return FolderReader.download(
        offered, lambda file: Path(hf_hub_download(repo, file, revision=commit)), weights
    )
