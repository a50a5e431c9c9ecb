import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from sdcp.models import ModelError, locate


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A hub on loopback that offers `folder` as org/model."""
    commit = "1" * 40

    class Pages(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            name = self.path.partition("?")[0].rpartition("/")[2]
            status, code, body = 200, "", b""
            if "/org/model" not in self.path:
                status, code = 404, "RepoNotFound"
            elif self.path.startswith("/api/"):
                files = [{"rfilename": path.name} for path in folder.iterdir()]
                body = json.dumps({"id": "org/model", "sha": commit, "siblings": files}).encode()
            elif name in server.gated:
                status, code = 403, "GatedRepo"
            else:
                body = (folder / name).read_bytes()
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        server.paths, server.gated = [], ()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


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
