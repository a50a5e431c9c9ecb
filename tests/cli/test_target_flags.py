"""The flags that describe a target, through whole commands."""

import json
import shutil

import pytest
import tokenizers

from sdcp.transport.tls.pki import init_ca, issue
from tests.models.conftest import folder, hub  # noqa: F401
from tests.support.commands import Api, Served, free_ports
from tests.support.tiny_models import reference_greedy, tiny_model

pytestmark = pytest.mark.full


def test_every_process_of_serve_has_the_same_commit_and_flags(shell, hub, folder, tmp_path):  # noqa: F811
    tiny_model(folder)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    (tmp_path / "own.jinja").write_text("<{{ messages[0].content }}>")
    hub.refs["v1"] = "2" * 40
    hub.after_each = lambda: hub.refs.update(v1="3" * 40)
    environ = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
    environ |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    flags = ["--target", "org/model", "--revision", "v1", "--max-model-len", "0.02k"]
    flags += ["--chat-template", "own.jinja", "--generation-config", "auto", "--processes"]
    api = Served(shell, *flags, environ=environ).wait(2)

    assert [each.name for each in tmp_path.glob("hub/*/snapshots/*")] == ["2" * 40]
    assert api.http.get("/v1/models").json()["data"][0]["max_model_len"] == 20
    assert "applying the sampling defaults of org/model: top_k=1" in api.process.log.read_text()
    chat = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
    usage = api.http.post("/v1/chat/completions", json=chat).json()["usage"]
    assert (usage["prompt_tokens"], usage["total_tokens"]) == (4, 20)
    sampled, greedy = (api.complete(prompt="Hi", **more) for more in ({}, {"temperature": 0}))
    assert sampled["choices"][0]["text"] == greedy["choices"][0]["text"]
    refused = api.http.post("/v1/completions", json={"prompt": "x" * 20}).json()
    assert refused["error"]["code"] == "context_length_exceeded"


def test_generate_takes_the_defaults_that_its_flags_leave_out(shell, target, tmp_path):
    model = shutil.copytree(target, tmp_path / "m")
    (model / "generation_config.json").write_text('{"temperature": 50.0}')
    flags = ["--target", model, "--generation-config", "auto", "--seed", 1, "--max-tokens", 8]

    def tokens(*more):
        return json.loads(shell.run("generate", "Hi", "--raw", "--json", *flags, *more))[
            "token_ids"
        ]

    assert tokens("--temperature", 0) == reference_greedy(model, list(b"Hi"), 8) != tokens()


def test_a_drafter_that_is_told_its_target_may_lack_its_added_token(shell, target, tmp_path):
    tuned = tiny_model(tmp_path / "tuned", vocab=260)
    backend = tokenizers.Tokenizer.from_file(str(tuned / "tokenizer.json"))
    backend.add_tokens(["<new>"])
    backend.save(str(tuned / "tokenizer.json"))
    init_ca(pki := tmp_path / "pki")
    port, *ports = free_ports(5)
    roles = ("router", "cache", "verifier", "drafter")
    uris = {role: f"https://127.0.0.1:{each}" for role, each in zip(roles, ports, strict=True)}
    (tmp_path / "sdcp.toml").write_text(
        f'target = "{tuned}"\ndraft = "{target}"\nstate_dir = "state"\n'
        f'drafter.sparse_top = 0\nnode = {{ca = "pki/ca.crt", routers = ["{uris["router"]}"]}}'
    )

    def start(role, *flags):
        cert = issue(pki, role, uris[role], tmp_path / role).cert
        return shell.daemon(role, "--config", "sdcp.toml", "--cert", cert, *flags)

    front = start("router", "--port", port, "--trust", uris["drafter"], "--max-model-len", 30)
    for role in roles[1:]:
        start(role)
    reply = Api(port, front).wait(2).complete(prompt=[5, 259], max_tokens=100, temperature=1)
    said = reply["choices"][0]["sdcp"]
    assert said["rule"] == 2 and said["drafted"] > 0
    assert reply["usage"]["total_tokens"] == 30  # though only the router has the cap
