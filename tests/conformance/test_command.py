"""`sdcp conformance` as a user runs it."""

import asyncio
import json
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from sdcp.cli.commands import app
from sdcp.errors import SdcpError
from tests.support.conformance import VOCAB, as_router, unused_uri
from tests.support.tiny_models import tiny_model
from tests.support.toy import ToyScorer

DIGESTS = ["--target-digest", "00" * 32, "--tokenizer-digest", "11" * 32]
ENDPOINTS = ["--verifier", "https://127.0.0.1:1", "--cache", "https://127.0.0.1:1", "--pki", "."]


def sdcp(*arguments):
    return [sys.executable, "-m", "sdcp", *map(str, arguments)]


def conformance(*arguments):
    command = sdcp("conformance", *arguments)
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.full
def test_sdcp_serve_passes_given_only_its_state_folder(tmp_path):
    target, draft = tiny_model(tmp_path / "target"), tiny_model(tmp_path / "draft", seed=1)
    state = tmp_path / "state"
    serve = sdcp("serve", "--target", target, "--draft", draft, "--port", 0, "--state-dir", state)
    with subprocess.Popen([*serve, "--threads", "1"]) as server:
        try:
            deadline = time.monotonic() + 120
            while not (state / "cluster.json").exists():
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            done = conformance("--state-dir", state, "--quiet-s", 0.2, "--json", "-")
            roster = json.loads((state / "cluster.json").read_text())["instances"]
            uris = {instance["role"]: instance["uri"] for instance in roster}
            where = ["--drafter", uris["drafter"], "--cache", uris["cache"], "--pki", state / "pki"]
            by_name = conformance(*where, "--target", target, "--only", "5.2 publishes")
        finally:
            server.terminate()
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["passed"] and [s["role"] for s in report["subjects"]] == ["verifier", "drafter"]
    skipped = {c["name"] for c in report["subjects"][0]["checks"] if c["outcome"] != "pass"}
    assert skipped == {"6.1 reports its status more often than ttl_ms"}
    assert (by_name.returncode, by_name.stderr) == (0, "")
    assert "1 passed, 0 failed, 0 skipped" in by_name.stdout


async def test_a_failure_is_printed_written_and_returned(rig, tmp_path):
    node = await rig.verifier(ToyScorer(vocab=VOCAB), intercept=as_router("sessions"))
    where = ["--verifier", node.uri, "--cache", rig.cache.uri, "--pki", rig.authority.folder]
    what = [
        "--target-digest",
        rig.card.weights.hex(),
        "--tokenizer-digest",
        rig.card.tokenizer.hex(),
    ]
    path = tmp_path / "results.json"
    done = await asyncio.to_thread(conformance, *where, *what, "--only", "9", "--json", path)
    assert done.returncode == 1
    reason = "the request, sent by a drafter, got 200, not a refusal"
    assert (
        f"9: security\n  fail  9 lets only a router start a session\n        {reason}\n"
        in done.stdout
    )
    report = json.loads(path.read_text())
    failures = [c for c in report["subjects"][0]["checks"] if c["outcome"] == "fail"]
    assert (report["version"], report["passed"]) == (1, False)
    assert [(c["section"], c["reason"]) for c in failures] == [("9", reason)]


async def test_an_unreachable_endpoint_is_one_line(rig):
    nowhere = unused_uri()
    where = ["--verifier", nowhere, "--cache", rig.cache.uri, "--pki", rig.authority.folder]
    done = await asyncio.to_thread(conformance, *where, *DIGESTS)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith(f"sdcp: cannot reach the verifier at {nowhere}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name what to check"),
        (["--verifier", "http://127.0.0.1:1"], "--verifier: .* does not start with https"),
        (ENDPOINTS[:2], "--pki is needed"),
        (ENDPOINTS, "give --target"),
        ([*ENDPOINTS, "--target-digest", "abc"], "64 hexadecimal digits"),
        ([*ENDPOINTS, *DIGESTS, "--vocab", "50", "--prompt", "1,50"], "token ids below 50"),
        ([*ENDPOINTS, *DIGESTS, "--only", "6.10"], "matches no check"),
        ([*ENDPOINTS, *DIGESTS], "cannot read ca.crt"),
        (["--state-dir", "absent"], "cannot read absent/cluster.json"),
        (["--state-dir", "."], "is not a list of instances"),
        (["--state-dir", ".", "--pki", "."], "--state-dir supplies"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cluster.json").write_text('{"instances": [1]}')
    with pytest.raises(SdcpError, match=cause):
        CliRunner().invoke(app, ["conformance", *arguments], catch_exceptions=False)
