import json
import shutil

import httpx
import pytest

from sdcp.models import Tokenizer
from sdcp.transport.tls.pki import init_ca, issue
from tests.support.commands import Api, free_ports
from tests.support.tiny_models import assert_greedy


@pytest.mark.full
def test_two_hosts(shell, target, tmp_path):
    """The router and the drafter share one cache daemon, and the verifier has another."""
    pki = tmp_path / "pki"
    shell.run("pki", "init", "--dir", pki)
    api_port, metrics_port, *ports = free_ports(7)
    near, far, router, drafter, verifier = (f"https://127.0.0.1:{port}" for port in ports)
    bare = shutil.copytree(target, tmp_path / "bare", ignore=lambda *_: ["model.safetensors"])
    config = tmp_path / "sdcp.toml"
    config.write_text(
        f'served_name = "tiny"\n[node]\nca = "pki/ca.crt"\nrouters = ["{router}/"]\n'
        f'[cache]\npeers = ["{near}", "{far}"]\n[drafter]\nsparse_top = 0\n'
    )

    def start(role, uri, host, *flags):
        cert = issue(pki, role, uri, tmp_path / f"{role}-{host}").cert
        return shell.daemon(role, "--config", config, "--cert", cert, "--state-dir", host, *flags)

    front = start("router", router, "a", "--target", bare, "--port", api_port, "--trust", drafter)
    processes = [
        front,
        start("drafter", drafter, "a", "--draft", target, "--target", bare),
        start("verifier", verifier, "b", "--target", target),
        start("cache", near, "a"),
        start("cache", far, "b", "--metrics-port", metrics_port),
    ]
    api = Api(api_port, front).wait(2)

    def far_cache(name):
        url = f"http://127.0.0.1:{metrics_port}/metrics"
        lines = httpx.get(url, trust_env=False, verify=False).text.splitlines()
        return next(float(x.split()[1]) for x in lines if x.startswith(f"sdcp_cache_{name} "))

    def logged(choice, host):
        ref = f"{near}/sessions/{choice['sdcp']['session']}/log"
        return json.loads(shell.run("log", ref, "--state-dir", host, "--json"))["token_ids"]

    (greedy,) = api.complete(model="tiny", prompt="hello", max_tokens=20, temperature=0)["choices"]
    assert_greedy(target, list(b"hello"), logged(greedy, "a"))
    assert far_cache("objects") == 0

    (sampled,) = api.complete(model="tiny", prompt="hello", max_tokens=40, temperature=1)["choices"]
    assert sampled["sdcp"]["rule"] == 2 and sampled["sdcp"]["accepted"] > 0
    assert far_cache("objects") > 0  # its copies of the drafter's dense rows
    assert far_cache("logs") == 0
    assert Tokenizer.load(target).decode(logged(sampled, "b")) == sampled["text"]

    for process in processes:
        process.terminate()
    assert [process.wait() for process in processes] == [0] * 5
    assert not shell.leftovers()


@pytest.mark.full
def test_a_role_names_what_it_lacks(shell, tmp_path):
    assert "needs --ca and --cert" in shell.refusal("verifier")
    init_ca(tmp_path)
    files = issue(tmp_path, "drafter", f"https://127.0.0.1:{free_ports(1)[0]}", tmp_path / "d")
    flags = ["--ca", files.ca, "--cert", files.cert, "--set", "node.cache_wait_s=0.1"]
    assert "is for a drafter, not a cache" in shell.refusal("cache", *flags)
    assert "start `sdcp cache`" in shell.refusal("drafter", "--draft", "suffix", *flags)
