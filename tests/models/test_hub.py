import pytest

from sdcp.models import ModelError, locate


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_only_needed_files_are_fetched_and_only_once(hub, sharded, capfd):
    needed = names(sharded)
    for name in ("consolidated.safetensors", "pytorch_model.bin", "vocab.json"):
        (sharded / name).write_text("unwanted")
    small = {name for name in needed if "safetensors" not in name}
    assert names(locate("org/model", weights=False)) == small
    assert names(found := locate("org/model")) == needed
    hub.paths.clear(), capfd.readouterr()
    assert locate("org/model") == found
    assert (hub.paths, capfd.readouterr()) == ([], ("", ""))


def test_an_interrupted_download_is_completed(hub, folder):
    (folder / "chat_template.jinja").write_text("text")
    hub.gated = ["chat_template.jinja"]
    with pytest.raises(ModelError, match="model org/model: it is gated"):
        locate("org/model")
    hub.gated = ()
    assert names(locate("org/model")) == names(folder)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("org/typo", "no such model on the hub"),
        ("not a name", "nor a valid hub name"),
        ("./absent", "no such folder"),
        ("org/model", "only safetensors"),
        (__file__, "is a file"),
    ],
    ids=["unknown", "invalid", "path", "pickled", "file"],
)
def test_a_bad_model_is_named_in_one_line(hub, folder, name, cause):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match=cause) as caught:
        locate(name)
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_hub_that_is_down_is_reported(hub):
    hub.shutdown(), hub.server_close()
    with pytest.raises(ModelError, match=r"org/model: .*download failed"):
        locate("org/model")


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("config.json", None, "config.json is missing"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("a.safetensors", None, "a.safetensors is missing"),
        ("a.safetensors", lambda data: data[:-1], "cut short"),
        ("model.safetensors.index.json", None, "only safetensors"),
        ("model.safetensors.index.json", lambda data: data.replace(b'"a.', b'"../a.'), "beside"),
    ],
)
def test_an_incomplete_folder_is_refused(sharded, name, spoil, cause):
    assert locate(str(sharded)) == sharded
    path = sharded / name
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(ModelError, match=cause):
        locate(str(sharded))
