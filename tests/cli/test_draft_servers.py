"""`--draft URL` against real servers."""

import json
import logging

import pytest

from sdcp import LLM, Params, Settings
from sdcp.drafter.proposers.remote.address import ServerOptions
from sdcp.models import locate
from tests.support.commands import Served, until
from tests.support.servers import Llama

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BODY = {"prompt": "The history of Paris begins", "max_tokens": 24, "temperature": 0}


@pytest.mark.full
@pytest.mark.models
def test_llama_server_drafts_and_may_freeze_die_and_return(shell, tmp_path):
    from bench.peers import gguf_files

    gguf_files.write(locate(SMOL), "Q8_0", tmp_path / "draft.gguf", "smollm")
    with Llama(tmp_path / "llama", tmp_path / "draft.gguf") as llama:
        shell.environ |= {"SDCP_DRAFT_SERVER_API_KEY": llama.key, "SDCP_DRAFT_SERVER_WAIT_S": "4"}
        flags = ["--target", SMOL, "--draft", llama.url, "--set", "drafter.suffix=false"]
        served = Served(shell, *flags).wait(2)

        def is_up():
            lines = served.http.get("/metrics").text.splitlines()
            return any(s.startswith("sdcp_draft_server_up") and s.endswith(" 1.0") for s in lines)

        def choice(**body):
            return served.complete(**(BODY | body))["choices"][0]

        def drafts_well():
            drafted = choice()
            assert drafted["text"] == alone
            return drafted["sdcp"]["accepted"] >= 8

        def check_drafting():
            until(is_up, "the draft server")
            until(drafts_well, "accepted tokens")

        alone = choice(sdcp={"drafters": "none"})["text"]
        check_drafting()
        for body in ({"temperature": 0.8, "seed": 1}, {"response_format": {"type": "json_object"}}):
            body |= {"max_tokens": 8, "ignore_eos": False}
            assert choice(**body)["text"] == choice(**body, sdcp={"drafters": "none"})["text"]
        (process,) = llama.processes
        for fault, cure in ((process.freeze, process.thaw), (process.kill, llama.start)):
            pieces = served.stream(**BODY, sdcp={"m_max": 2})
            first = next(pieces)
            fault()
            assert first + "".join(pieces) == alone
            until(lambda: not is_up(), "the drafter to notice")
            cure()
            check_drafting()
    log = served.process.log.read_text()
    assert "it is sent ids and returns ids" in log and llama.key not in log


@pytest.mark.full
def test_sdcp_drafts_for_sdcp_and_credentials_show_nowhere(shell, target, caplog):
    upstream = Served(shell, "--target", target, "--draft", "none", key="sesame").wait(1)
    (shell.folder / "key").write_text("sesame\n")
    caplog.set_level(logging.INFO, "sdcp.drafter")
    server = ServerOptions(api_key_file=shell.folder / "key", wait_s=20)
    settings = Settings(always_speculate=True, draft_server=server)
    with LLM(target, upstream.url, settings) as llm:
        result = llm.generate("hi", Params(max_tokens=24, ignore_eos=True), raw=True)
    assert "it is sent ids and returns ids" in caplog.text
    alone = upstream.complete(prompt="hi", max_tokens=24, temperature=0, sdcp={"tokens": True})
    ids = [token["id"] for token in alone["choices"][0]["sdcp"]["tokens"]]
    assert result.token_ids == ids and result.accepted >= 12

    # This server takes only bearer tokens, so the drafter has a refusal to report.
    url = upstream.url.replace("//", "//user:sesame@")
    flags = ["--target", target, "--draft", url, "--processes", "--log-level", "debug"]
    served = Served(shell, *flags, "--state-dir", shell.folder / "second").wait(2)
    (drafter,) = [each for each in served.alive() if each["role"] == "drafter"]
    assert not drafter["trusted"]
    assert served.complete(prompt="hi", max_tokens=4)["choices"][0]["sdcp"]["rule"] == 192
    until(lambda: "answered 401" in served.process.log.read_text(), "the warning")
    roster = (shell.folder / "second/cluster.json").read_text()
    shown = [json.dumps(served.status()), served.http.get("/metrics").text, roster]
    shown += [served.process.log.read_text(), shell.refusal("drafter", "--draft", url)]
    assert f"{upstream.url}/v1" in shown[0] and "sesame" not in "".join(shown)
