import json

import pytest
from huggingface_hub import constants

from sdcp.cluster.catalog import gather, pinned, served_model
from sdcp.config.settings import Settings
from sdcp.models import Checkpoint, ModelError, locate
from sdcp.models.hub import locate_files
from tests.support.tiny_gguf import tiny_gguf
from tests.support.tiny_models import tiny_model

ONE, TWO, THREE = (digit * 40 for digit in "123")


def commits_fetched(hub):
    return {path.split("/")[4] for path in hub.paths if "/resolve/" in path}


@pytest.fixture(params=["org/model", "org/model:Q8_0"])
def name(request, hub, folder):
    if ":" in request.param:
        tiny_gguf(folder / "m-Q8_0.gguf")
    return request.param


@pytest.mark.parametrize("revision", ["v1", "refs/pr/7", TWO])
def test_a_revision_gives_its_commit_and_then_works_offline(hub, name, revision, monkeypatch):
    hub.refs[revision] = TWO
    found = locate(name, revision=revision)
    assert TWO in found.parts and commits_fetched(hub) == {TWO}
    assert ONE in locate(name).parts
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(name, revision=revision) == locate(name, revision=TWO) == found
    assert ONE in locate(name).parts
    for weights in (False, True):
        assert pinned(Settings(target=name, revision=revision), weights).revision == TWO
        assert pinned(Settings(target=name), weights).revision == ONE
    for absent in (THREE, "other"):
        with pytest.raises(ModelError, match=f"at revision {absent}: there is no complete cached"):
            locate(name, revision=absent)


def test_a_branch_is_followed_and_a_cached_commit_needs_no_call(hub, name):
    hub.refs["dev"] = TWO
    locate(name, revision="dev")
    hub.refs["dev"] = THREE
    assert THREE in locate(name, revision="dev").parts
    hub.paths.clear()
    assert (TWO in locate(name, revision=TWO).parts, hub.paths) == (True, [])


def test_a_download_keeps_to_one_commit_while_the_branch_moves(hub, sharded):
    hub.after_each = lambda: setattr(hub, "commit", TWO)
    found = locate("org/model")
    assert found.name == ONE and commits_fetched(hub) == {ONE}
    assert len(Checkpoint(found).weight_files) == 2


def test_so_do_an_adapters_files(hub):
    hub.after_each = lambda: setattr(hub, "commit", TWO)
    found = locate_files("org/model", ["config.json", "model.safetensors"], "adapter")
    assert {path.name for path in found.iterdir()} == {"config.json", "model.safetensors"}


def test_a_cluster_reads_one_commit_even_if_an_older_tokenizer_is_cached(hub, folder):
    tiny_model(folder, context=100)
    stale = served_model(settings := Settings(target="org/model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 200}))
    hub.commit = TWO
    hub.after_each = lambda: setattr(hub, "commit", THREE)
    catalog = gather(settings, print, stale)
    assert catalog.settings.revision == catalog.cards["org/model"].folder.name == TWO
    assert (stale.target.context, catalog.model.target.context) == (100, 200)


def test_a_target_that_drafts_for_itself_has_one_revision(hub, folder):
    tiny_model(folder)
    hub.refs["v1"] = TWO
    gather(Settings(target="org/model", draft=["org/model"], revision="v1"), print)
    assert commits_fetched(hub) == {TWO}


def test_a_bad_revision_is_refused(hub, folder):
    with pytest.raises(ModelError, match="at revision typo: the hub has no such branch, tag"):
        locate("org/model", revision="typo")
    with pytest.raises(ModelError, match="is no branch, tag or commit"):
        locate("org/model", revision="../x")
    with pytest.raises(ModelError, match="is local, and only a model on the hub has a revision"):
        gather(Settings(target=folder, revision=ONE), print)
