import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from tests.support.tiny_tokenizer import save_llama_2_tokenizer


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """The hub's cache stays where it is, since its constants are imported before the change."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    """A model with a tokenizer in the style of Llama 2, whose files can be spoilt."""
    folder = tmp_path / "model"
    folder.mkdir()
    save_llama_2_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 320}))
    save_file({"weight": np.arange(64, dtype=np.float32)}, folder / "model.safetensors")
    return folder


@pytest.fixture
def sharded(folder):
    (folder / "model.safetensors").rename(folder / "b.safetensors")
    save_file({"bias": np.ones(4, np.float32)}, folder / "a.safetensors")
    index = {"weight_map": {"weight": "b.safetensors", "bias": "a.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A hub on loopback that offers `folder` as org/model, at `commit` and at each of `refs`."""

    class Pages(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            name = unquote(self.path.partition("?")[0].split("/", 5)[-1])
            status, code, body, commit = 200, "", b"", server.commit
            asked = re.search(r"/(?:resolve|revision)/([^/?]+)", self.path)
            if (revision := unquote(asked[1]) if asked else "main") != "main":
                commit = server.refs.get(revision, revision)
            server.after_each()
            if "/org/model" not in self.path:
                status, code = 404, "RepoNotFound"
            elif len(commit) != 40:
                status, code, commit = 404, "RevisionNotFound", ""
            elif self.path.startswith("/api/"):
                paths = filter(Path.is_file, folder.rglob("*"))
                files = [{"rfilename": str(path.relative_to(folder))} for path in paths]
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
                with suppress(ConnectionError):  # a client that wants only a header hangs up
                    for at in range(0, len(body), 1 << 16):
                        server.sent += self.wfile.write(body[at : at + (1 << 16)])

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        server.paths, server.gated, server.sent, server.commit = [], (), 0, "1" * 40
        server.refs, server.after_each = {}, lambda: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()
