"""The GPU benchmark: its weights, its client, its stages and its command."""

import io
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random

import psutil
import pytest
import torch
import transformers

import sdcp
from bench.gpu import run
from bench.gpu.__main__ import parse
from bench.gpu.child import Child
from bench.gpu.plan import PLANS, Load
from bench.gpu.report import Card, Sample, ServerFigures, print_report
from bench.gpu.stages import ROOT
from bench.gpu.streams import Streams
from bench.gpu.weights import write_models
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer

TINY, REAL = PLANS["cpu"], PLANS["cuda"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        write_models(TINY, folder, "cpu")
    return folder


def choices_after_every_word(folder):
    """The likeliest token and its chance at a temperature of 0.7, in texts of 64 words."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor(sorted(TINY.cycle)).view(-1, 64)).logits
    return (logits.flatten(0, 1) / 0.7).softmax(-1).max(-1)


def test_the_target_writes_the_cycle_and_the_drafter_agrees_three_times_in_four(models):
    target, draft = (choices_after_every_word(models / name) for name in ("target", "draft"))
    assert target.indices.tolist() == [TINY.target_next[word] for word in sorted(TINY.cycle)]
    assert (target.indices == draft.indices).float().mean() == 0.75
    assert min(target.values.min(), draft.values.min()) > 0.9999


def test_every_token_of_the_cycle_is_a_word_and_none_ends_a_text(models):
    tokenizer = Tokenizer.load(models / "target")
    assert tokenizer.size == TINY.target.vocab
    assert tokenizer.digest == Tokenizer.load(models / "draft").digest
    text = tokenizer.decode(TINY.cycle)
    assert text.isascii() and len(set(text.split())) == len(TINY.cycle)
    assert tokenizer.encode(text) == TINY.cycle
    assert tokenizer.stop_tokens and set(tokenizer.stop_tokens).isdisjoint(TINY.cycle)


def test_the_real_shapes_have_the_published_numbers_of_weights():
    assert REAL.target.parameters == 8_030_261_248
    assert REAL.draft.parameters - 128_256 * 2048 == 1_235_814_400  # which has a tied head


def test_a_token_that_leaves_the_cycle_is_counted():
    (prompt,) = TINY.prompts(Load(1, 5), Random(0))
    first = TINY.target_next[prompt[-1]]
    assert TINY.count_wrong(prompt, [first, TINY.target_next[first]]) == 0
    assert TINY.count_wrong(prompt, [first, first]) == 1
    assert TINY.count_wrong(prompt, [0, first]) == 2


def test_bandwidth_counts_weights_and_kv_and_is_left_out_where_tokens_are_drafted(capsys):
    figures = ServerFigures(2.0, 1.0, 0.5, 300, 0, 100, 400, 75, 0.01)
    alone = Sample("alone", Load(64, 2048), 4000.0, 2000, 1000, 1, 2, 10, 0)
    drafted = Sample("drafted", Load(1, 128), 150.0, 200, 100, 1, 1, 10, 0, figures)
    print_report(REAL, Card("card", 3e12), [alone, drafted])
    rows = [line.split("|")[2:-1] for line in capsys.readouterr().out.splitlines()]
    rates, costs = (
        [cell.strip() for cell in row] for row in rows if "drafted " in "".join(row[:1])
    )
    assert rates[4] == ""
    assert costs[1:] == ["20.00", "50%", "25%", "3.00", "100%", "4.0", "0.75", "1%"]
    # 15.0 GB of weights and 16.8 GB of KV, 62.5 times a second.
    assert [row[4].strip() for row in rows if "alone" in "".join(row[:1])] == ["66%"]


@contextmanager
def answering(events, piece_bytes):
    """Streams from a server that sends these lists of tokens, cut anywhere, and then hangs up."""
    reply = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
    for tokens in events:
        listed = [{"id": token, "origin": "accepted"} for token in tokens]
        data = b"data: %b\n\n" % json.dumps({"choices": [{"sdcp": {"tokens": listed}}]}).encode()
        reply += b"%x\r\n%b\r\n" % (len(data), data)

    def answer():
        with listener.accept()[0] as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.recv(1 << 16)
            for start in range(0, len(reply), piece_bytes):
                peer.sendall(reply[start : start + piece_bytes])
                time.sleep(0.001)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=answer)).start()
        with closing(Streams(f"http://127.0.0.1:{listener.getsockname()[1]}", [{}])) as streams:
            yield streams
        thread.join()


@pytest.mark.parametrize("piece_bytes", [5, 1000])
def test_the_client_counts_tokens_however_they_are_cut_and_refuses_an_early_end(piece_bytes):
    with answering([[1], [2, 3, 4], []], piece_bytes) as streams:
        with pytest.raises(SdcpError, match="ended early"):
            streams.read_until(lambda: False)
        assert (streams.count, streams.each[0].tokens()) == (4, [1, 2, 3, 4])


def test_a_stage_that_runs_out_of_time_is_ended_with_what_it_started(capsys):
    script = "echo 'now INFO    sdcp[1] session=7 opened'; sleep 60 & echo $!; wait"
    log = io.StringIO()
    with closing(Child("slow", ["sh", "-c", script], 0.5, log)) as child:
        assert child.wait() is None
    (printed,) = capsys.readouterr().out.splitlines()
    assert "session=7" in log.getvalue() and child.elapsed_s < 5
    running = {p.pid for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"]}
    assert int(printed.split()[-1]) not in running


def test_a_flag_can_be_passed_on_as_the_next_word():
    assert parse(["--sdcp-flags", "--processes", "--runs", "1"]).sdcp_flags == "--processes"


def test_a_bundle_without_sdcp_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="has no wheel of sdcp"):
        run.unpack(tmp_path, tmp_path / "unpacked")


@pytest.fixture
def command(tmp_path):
    """Runs a bundle that has only sdcp's wheel, since this environment has the rest."""
    package = Path(sdcp.__file__).parent
    (tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(tmp_path / "wheels/sdcp-0.whl", "w") as wheel:
        for file in package.rglob("*"):
            if file.is_file() and file.suffix != ".pyc":
                wheel.write(file, file.relative_to(package.parent))
    for name in ("bench", "tests"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=ignored)
    shutil.copy(ROOT / "pyproject.toml", tmp_path / "source")
    shutil.copy(run.__file__, tmp_path / "run")
    words = [sys.executable, tmp_path / "run"]
    return lambda *flags: subprocess.run([*words, *flags], capture_output=True, text=True)


@pytest.mark.full
def test_the_smoke_mode_tests_and_measures_what_is_in_the_wheel(command):
    where = command("--exec", sys.executable, "-c", "import sdcp; print(sdcp.__file__)")
    assert "/site/sdcp/__init__.py" in where.stdout
    result = command("--device", "cpu", "--runs", "1")
    assert result.returncode == 0, result.stdout + result.stderr
    for part in ("tests passed", "sdcp, alone", "sdcp, drafted", "transformers, static"):
        assert part in result.stdout


@pytest.mark.full
def test_a_stage_that_fails_does_not_stop_the_next(command):
    stages = ["--only", "alone", "transformers", "--streams", "1"]
    result = command("--device", "cpu", *stages, "--config", "no_such_key = 1")
    assert result.stderr == "error: these stages did not pass: alone\n"
    assert "unknown key no_such_key" in result.stdout and "transformers, eager" in result.stdout
