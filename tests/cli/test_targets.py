"""One router, several targets."""

import json
import shutil
from dataclasses import replace

import pytest

from sdcp.cluster import Settings
from sdcp.config.load import load
from sdcp.config.settings import TargetSettings
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer, describe
from sdcp.protocol.codes import StatusRole
from sdcp.router.registry import Peer, Registry
from sdcp.router.request import Target
from sdcp.transport.base import Identity
from sdcp.transport.tls.pki import init_ca, issue
from tests.support.commands import Api, free_ports, until
from tests.support.tiny_models import reference_greedy, tiny_model


@pytest.mark.full
def test_each_target_has_its_own_verifiers_and_drafters(shell, target, tmp_path):
    """`other` has other weights and another tokenizer, and its verifier comes and goes."""
    other = tiny_model(tmp_path / "other", seed=1)
    words = json.loads((other / "tokenizer.json").read_text())
    vocab = words["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(words))
    bare = shutil.copytree(other, tmp_path / "bare", ignore=lambda *_: ["model.safetensors"])
    init_ca(tmp_path / "pki")
    api_port, *ports = free_ports(7)
    uris = (f"https://127.0.0.1:{port}" for port in ports)
    file = tmp_path / "sdcp.toml"
    file.write_text(
        f'state_dir = "state"\n[node]\nca = "pki/ca.crt"\nrouters = "https://127.0.0.1:{ports[0]}"\n'
        f'[[targets]]\ntarget = "{target}"\nserved_name = "one"\n'
        f'[[targets]]\ntarget = "{bare}"\nserved_name = "two"\n'
        f'target_weights = "{describe(str(other)).weights.hex()}"\n'
    )

    def start(role, *flags):
        uri = next(uris)
        cert = issue(tmp_path / "pki", role, uri, tmp_path / f"{role}-{uri[-5:]}").cert
        return shell.daemon(role, "--config", file, "--cert", cert, *flags)

    def ask(model, **more):
        body = {"model": model, "prompt": "abab", "max_tokens": 12, "temperature": 0, **more}
        return api.http.post("/v1/completions", json=body | {"ignore_eos": True})

    def check(model, folder, **more):
        tokenizer = Tokenizer.load(folder)
        (choice,) = ask(model, **more).raise_for_status().json()["choices"]
        expected = reference_greedy(folder, tokenizer.encode("abab"), 12)
        assert choice["text"] == tokenizer.decode(expected)
        return choice["sdcp"]

    api = Api(api_port, start("router", "--port", api_port))
    start("cache")
    start("verifier", "--target", target)
    start("drafter", "--draft", target)
    api.wait(2)
    assert [model["id"] for model in api.http.get("/v1/models").json()["data"]] == ["one", "two"]
    assert api.http.get("/health").json() == {"status": "degraded"}
    refused = ask("two")
    assert refused.status_code == 503 and "no verifier is serving two" in refused.text
    assert check("one", target)["accepted"] > 0
    shown = shell.run("status", "--port", api_port)
    assert "one, two (not ready)" in shown and f"{target} (for one)" in shown

    second = start("verifier", "--target", other)
    api.wait(3)
    assert api.http.get("/health").json() == {"status": "ok"}
    assert check("two", other)["drafted"] == 0
    assert "no drafter runs" in ask("two", sdcp={"drafters": [target]}).text
    start("drafter", "--draft", "suffix")
    served = {each["name"]: each["targets"] for each in api.wait(4).alive()}
    assert served == {
        "one": ["one"],
        str(other): ["two"],
        target: ["one"],
        "suffix": ["one", "two"],
    }

    second.kill()
    until(lambda: api.http.get("/health").json() == {"status": "degraded"}, "the loss")
    check("", target)


def names(settings):
    return [(each.target, each.target_name) for each in settings.each_target()]


def test_target_comes_before_targets_and_takes_what_they_say_of_it():
    tables = (
        f'[{{target = "a"}}, {{target = "b", served_name = "B", target_weights = "{"11" * 32}"}}]'
    )
    settings = load(None, {"SDCP_TARGETS": tables})
    assert names(settings) == [("a", "a"), ("b", "B")]
    assert names(replace(settings, target="c")) == [("c", "c"), ("a", "a"), ("b", "B")]
    chosen = replace(settings, target="b")
    assert chosen.target_name == "B" and names(chosen) == [("b", "B"), ("a", "a")]
    assert chosen.each_target()[0].target_weights == b"\x11" * 32
    assert settings.drafts == ("suffix",)


@pytest.mark.full
def test_what_is_ambiguous_is_refused(shell):
    settings = Settings(targets=(TargetSettings("a"),))
    with pytest.raises(SdcpError, match="choose one with --target"):
        _ = settings.target_model
    with pytest.raises(SdcpError, match="served_name and target_weights need a target"):
        replace(settings, served_name="x").each_target()
    two = ["router", "--target", "a", "--target", "b", "--served-name", "x"]
    assert "not 1 for 2" in shell.refusal(*two)
    assert "two targets are called x" in shell.refusal(*two, "--served-name", "x")


def test_among_several_targets_a_verifier_must_be_known_to_run_one():
    first, second = (Target(name, bytes(32), 8, 8, name.encode() * 32) for name in "ab")
    registry = Registry([Peer("https://listed", model=second.weights)])
    for uri in ("https://listed", "https://silent"):
        status = {"instance": uri, "role": StatusRole.VERIFIER, "load": 0, "queue": 0, "ttl_ms": 9}
        registry.report(Identity("verifier", uri), status, 0)
    assert [verifier.uri for verifier in registry.verifiers(first, 0)] == ["https://silent"]
    registry.sole_target = False
    assert registry.verifiers(first, 0) == []
    assert [verifier.uri for verifier in registry.verifiers(second, 0)] == ["https://listed"]
