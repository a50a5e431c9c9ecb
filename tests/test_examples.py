import re

import pytest

from sdcp import LLM, Params
from tests.support.command_fixtures import shell, target  # noqa: F401
from tests.support.commands import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(shell, target):  # noqa: F811
    def run(name, *more):
        process = shell.python(EXAMPLES / name, target, *more)
        out, errors = process.stdout.buffer.read().decode(), process.stderr.read()
        assert (process.wait(), errors) == (0, "")
        assert not shell.leftovers()
        return out

    return run


@pytest.fixture(scope="module")
def alone(target):  # noqa: F811
    with LLM(target, "none") as llm:
        yield lambda prompt, **params: llm.generate(prompt, Params(**params)).text


def test_every_example_is_tested():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {"stream", "batch", "own_drafter"}


def test_stream(example, alone):
    assert example("stream.py", "suffix") == alone("Why is the sky blue?", max_tokens=64) + "\n"


def test_batch(example, alone):
    lines = example("batch.py").splitlines()
    text = alone("Name a desert.", max_tokens=32, temperature=0.7, seed=1)
    assert (len(lines), lines[-1]) == (3, f"Name a desert. {text!a}")


def test_own_drafter(example, alone):
    text = alone("Repeat five times: the tide comes in.", max_tokens=64)
    pattern = re.escape(text) + r"\n\d+ of [1-9]\d* guesses accepted\n"
    assert re.fullmatch(pattern, example("own_drafter.py"))
