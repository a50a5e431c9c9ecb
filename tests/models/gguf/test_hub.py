import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download

from sdcp import LLM, Params, SdcpError
from sdcp.cluster.catalog import gather, served_model
from sdcp.config.settings import Settings
from sdcp.models import Checkpoint, ModelError, Tokenizer, describe, locate
from sdcp.models.gguf_names import choose
from tests.support.tiny_gguf import tiny_gguf


@pytest.mark.parametrize(
    ("tag", "files", "chosen"),
    [
        ("q4_k_m", ["m-Q4_K_S", "m.Q4_K_M"], 1),
        ("F16", ["m-BF16", "mmproj-F16", "x-F16"], 2),
        ("Q4_0", ["a-Q4_0_4_4", "b-Q4_0"], 1),
        ("Q8_0", ["Q8_0/m-Q8_0-00002-of-00002", "Q8_0/m-Q8_0-00001-of-00002"], 1),
        ("", ["a-F16", "a-Q8_0", "b-Q4_K_M"], 2),
        ("", ["a-F16", "a-Q8_0"], 1),
        ("", ["imatrix", "z", "m-Q5_K_M"], 2),
    ],
)
def test_a_file_is_chosen_by_its_tag(tag, files, chosen):
    assert (
        choose(["README.md", *(f"{file}.gguf" for file in files)], tag) == f"{files[chosen]}.gguf"
    )


@pytest.fixture
def repo(hub, folder):
    """org/model as quantisers publish it: several GGUF files, and some of the original's."""
    (folder / "model.safetensors").unlink()
    (folder / "Q8_0").mkdir()
    tiny_gguf(folder / "m-Q4_K_M.gguf", kind="Q4_0")
    tiny_gguf(folder / "Q8_0/m-Q8_0.gguf", tensors_per_part=12)
    return folder


def downloaded():
    return {path.name for path in Path(constants.HF_HUB_CACHE).glob("*/snapshots/**/*.*")}


def test_only_the_tags_parts_are_fetched_and_only_once(hub, repo):
    card = describe("org/model:Q8_0")
    assert downloaded() == {"m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"}
    assert card.weights == describe(repo / "Q8_0" / card.folder.name).weights
    hub.paths.clear()
    assert locate("org/model:q8_0") == card.folder
    assert Tokenizer.load(locate("org/model:Q8_0", weights=False)).digest == card.tokenizer
    assert hub.paths == []


def test_without_a_tag_the_choice_does_not_depend_on_what_is_cached(hub, repo):
    locate("org/model:Q8_0")
    assert (found := locate("org/model")).name == "m-Q4_K_M.gguf"
    hub.paths.clear()
    assert (locate("org/model"), hub.paths) == (found, [])


def test_without_a_tag_safetensors_come_first(hub, folder):
    tiny_gguf(folder / "m-Q4_K_M.gguf")
    assert locate("org/model").is_dir()
    assert locate("org/model:Q4_K_M").is_file()


@pytest.mark.parametrize("tag", ["Q4_K_M", "Q8_0"])
def test_a_router_fetches_only_the_header(hub, repo, tag, monkeypatch):
    first = min(repo.rglob(f"m-{tag}*"))
    os.truncate(first, 48 << 20)
    target = served_model(Settings(target=f"org/model:{tag}")).target
    assert (target.vocab, target.tokenizer) == (259, Tokenizer.load(first).digest)
    assert downloaded() == set()
    assert hub.sent < 24 << 20  # what the sockets' buffers took before the client hung up
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(f"org/model:{tag}", weights=False).stat().st_size < 8 << 10
    with pytest.raises(ModelError, match="no complete cached copy, and HF_HUB_OFFLINE"):
        locate(f"org/model:{tag}")


@pytest.mark.full
def test_a_cluster_runs_on_tagged_names(repo):
    with LLM("org/model:Q4_K_M", "org/model:Q8_0", Settings(always_speculate=True)) as llm:
        assert llm.generate("Hello", Params(max_tokens=24, ignore_eos=True)).accepted > 0


def test_a_header_that_the_first_version_kept_is_found(hub):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/assets-v1", constants.HF_ASSETS_CACHE)
    assert Checkpoint(locate("org/model:Q8_0", weights=False)).context == 256
    assert hub.paths == []


def test_a_damaged_header_is_fetched_again(repo):
    os.truncate(header := locate("org/model", weights=False), 100)
    assert Checkpoint(locate("org/model", weights=False)).vocab == 259
    assert header.stat().st_size > 100


def test_the_header_follows_the_weights_to_a_later_commit(hub, repo):
    locate("org/model", weights=False)
    hub.commit = "2" * 40
    tiny_gguf(repo / "m-Q4_K_M.gguf", metadata={"llama.context_length": 99})
    assert Checkpoint(locate("org/model")).context == 99
    header = locate("org/model", weights=False)
    assert (Checkpoint(header).context, [*header.parent.iterdir()]) == (99, [header])


def test_an_interrupted_download_is_completed(hub, repo):
    hub.gated = ["Q8_0/m-Q8_0-00002-of-00002.gguf"]
    with pytest.raises(ModelError, match="it is gated"):
        locate("org/model:Q8_0")
    hub.gated = ()
    assert len(Checkpoint(locate("org/model:Q8_0")).weight_files) == 2


def test_offline_a_file_that_another_program_cached_is_used(repo, monkeypatch):
    path = hf_hub_download("org/model", "m-Q4_K_M.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("org/model:Q4_K_M") == Path(path)


def test_offline_our_own_download_is_found_without_its_header(repo, monkeypatch):
    path = locate("org/model:Q4_K_M")
    shutil.rmtree(constants.HF_ASSETS_CACHE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("org/model:Q4_K_M") == path


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ("Q5_K_M", "no GGUF file has the tag Q5_K_M; there are: .*m-Q4_K_M.gguf"),
        ("Q2_K", "m-Q2_K.gguf has output.weight of type Q2_K.*extra `llama`"),
        ("F16", "m-F16.gguf has the architecture 'gemma3'.*extra `llama`"),
        ("Q8_0", "incomplete: Q8_0/m-Q8_0-00002-of-00002.gguf is missing"),
        ("Q4_K_M", "it is gated"),
    ],
)
def test_a_bad_model_is_refused_before_its_weights_are_fetched(hub, repo, tag, cause):
    tiny_gguf(repo / "m-Q2_K.gguf", tensors={"output.weight": (np.ones((1, 256)), "Q2_K")})
    tiny_gguf(repo / "m-F16.gguf", "gemma3")
    (repo / "Q8_0/m-Q8_0-00002-of-00002.gguf").unlink()
    hub.gated = ["m-Q4_K_M.gguf"]
    with pytest.raises(SdcpError, match=cause):
        gather(Settings(target=f"org/model:{tag}"), print)
    assert downloaded() == set()
