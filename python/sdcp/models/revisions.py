"""Keeps track of the commits that branches and tags stand for, in the hub client's cache."""

import re
from contextlib import suppress
from pathlib import Path

from sdcp.models.files import write_whole

DEFAULT = "main"
COMMIT = re.compile("[0-9a-f]{40}")
# No part begins with a dot, so a revision is safe as a relative path.
REVISION = re.compile(r"(?=.{1,200}$)\w[\w.+@-]*(/\w[\w.+@-]*)*")


def repo_folder(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(("models", *repo.split("/"))))


def remember(repo: str, revision: str, commit: str) -> None:
    """Notes a revision's commit for starts without a network. A download by commit does not."""
    if recall(repo, revision) != commit:
        with suppress(OSError):  # the cache may be read-only
            write_whole(repo_folder(repo) / "refs" / revision, commit.encode())


def recall(repo: str, revision: str) -> str | None:
    """The commit that a revision stood for when the hub was last asked."""
    if COMMIT.fullmatch(revision):
        return revision
    with suppress(OSError, ValueError):
        if found := COMMIT.match((repo_folder(repo) / "refs" / revision).read_text()):
            return found[0]
    return None
