import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from sdcp.models import Tokenizer, locate
from tests.support.commands import until
from tests.support.slow_engine import SLOW
from tests.support.tiny_models import assert_greedy

MEMBERS = {"text", "token_ids", "finish_reason", "rounds", "drafted", "accepted"}
MEMBERS |= {"first_token_s", "decode_tokens_per_s"}


def chat(folder, text):
    return Tokenizer.load(folder).encode_chat([{"role": "user", "content": text}])


@pytest.mark.full
def test_the_streamed_text_is_that_of_the_json(shell, target):
    command = ["generate", "hi", "--target", target, "--draft", target, "--max-tokens", 30]
    result = json.loads(shell.run(*command, "--json"))
    assert set(result) == MEMBERS
    assert 0 < result["accepted"] <= result["drafted"]
    assert result["rounds"] < len(result["token_ids"])
    assert_greedy(target, chat(target, "hi"), result["token_ids"])

    process = shell.start(*command)
    out, errors = process.stdout.buffer.read().decode(), process.stderr.read()
    assert (process.wait(), out) == (0, result["text"] + "\n")
    *progress, closing = errors.splitlines()
    assert {line.split()[0] for line in progress} == {"preparing", "loading"}
    assert "tokens/s" in closing and "accepted" in closing
    assert not shell.leftovers()


def test_raw_and_without_extensions(shell, target):
    flags = ["--draft", target, "--max-tokens", 20, "--raw", "--no-extensions", "--json"]
    result = json.loads(shell.run("generate", "hi", "--target", target, *flags))
    assert_greedy(target, list(b"hi"), result["token_ids"])
    assert 0 < result["accepted"] <= result["drafted"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "the prompt is empty"),
        (["x" * 300], "the prompt is too long"),
        (["hi", "--draft", "./absent"], "./absent: no such folder"),
        (["hi", "--draft", "nobody/nothing"], "nobody/nothing"),
        (["hi", "--draft", "none", "--draft", "suffix"], "--draft"),
        (["hi", "--max-tokens", "many"], "--max-tokens"),
        (["hi", "--top-p", "1.5"], "--top-p needs a number from 0 to 1"),
        (["hi", "--rule", "3"], "--rule needs one of 1, 2, 192"),
        (["hi", "--dtype", "int4"], "--dtype: engine.dtype needs one of"),
        (["hi", "--engine", "absent:Engine"], "cannot import the engine absent:Engine"),
        (["hi", "--temprature", "1"], "--temperature"),
    ],
)
def test_bad_input_gets_one_line(shell, target, arguments, cause):
    line = shell.refusal(
        "generate", "--target", target, *arguments, environ={"HF_HUB_OFFLINE": "1"}
    )
    assert cause in line
    assert not shell.leftovers()


def test_other_tokenizers_are_refused_before_any_weights_are_needed(shell, target, tmp_path):
    other = shutil.copytree(target, tmp_path / "other", ignore=lambda *_: ["model.safetensors"])
    table = json.loads((other / "tokenizer.json").read_text())
    table["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    (other / "tokenizer.json").write_text(json.dumps(table))
    line = shell.refusal("generate", "hi", "--target", other, "--draft", target)
    assert "different tokenizers" in line and str(other) in line and target in line


def test_a_closed_pipe_gets_one_line(shell, target):
    reader, writer = os.pipe()
    os.close(reader)
    process = shell.start("generate", "hi", "--target", target, stdout=writer)
    os.close(writer)
    lines = [line for line in process.communicate()[1].splitlines() if target not in line]
    assert (process.returncode, lines) == (1, ["sdcp: standard output was closed by its reader"])
    assert not shell.leftovers()


@pytest.mark.parametrize(
    ("brake", "number"), [("loading", signal.SIGTERM), ("slow", signal.SIGINT)]
)
def test_a_signal_leaves_nothing_behind(shell, target, brake, number):
    (shell.brakes / brake).touch()
    process = shell.start("generate", "hi", "--target", target, "--engine", SLOW)
    until((shell.brakes / "began").exists, "the engine")
    if brake == "slow":
        assert process.stdout.buffer.read(1)
    assert len(shell.leftovers()) == 2
    process.send_signal(number)
    process.send_signal(number)
    assert all(target in line for line in process.stderr.read().splitlines())
    assert process.wait() == 128 + number
    assert not shell.leftovers()


def test_help_and_import_load_nothing_heavy(shell):
    process = shell.python("-X", "importtime", "-m", "sdcp", "--help")
    out, trace = process.communicate()
    imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert "generate" in out and "typer" in imported
    assert imported.isdisjoint({"torch", "numpy", "grpc", "fastapi", "asyncio", "tokenizers"})


@pytest.mark.models
@pytest.mark.parametrize(
    ("model", "draft"),
    [
        ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        pytest.param("openai-community/gpt2", "distilbert/distilgpt2", marks=pytest.mark.full),
    ],
)
def test_real_models_give_the_greedy_output_of_transformers(shell, model, draft):
    text = "The three longest rivers in the world are"
    flags = ["--target", model, "--draft", draft, "--max-tokens", 24, "--json"]
    result = json.loads(shell.run("generate", text, *flags))
    folder = Path(locate(model))
    prompt = Tokenizer.load(folder).encode(text) if "gpt2" in model else chat(folder, text)
    assert len(result["token_ids"]) > 10 and result["accepted"] > 0
    assert_greedy(folder, prompt, result["token_ids"])
