import json

import pytest

from sdcp.cli.commands import app
from sdcp.cli.measuring import read_prompts
from sdcp.errors import SdcpError

GOOD = {"--pass": "1=10,8=10,16=20", "--draft-step": "1", "--acceptance": "0.8"}


def arguments(changes):
    return ["plan", *(f"{flag}={value}" for flag, value in (GOOD | changes).items())]


@pytest.fixture
def plan(capfd):
    def run(changes, *more):
        app([*arguments(changes), *more], standalone_mode=False)
        return capfd.readouterr().out

    return run


def test_it_prints_a_plan_without_loading_a_model_library(shell):
    process = shell.python("-X", "importtime", "-m", "sdcp", *arguments({"--delay": 5}))
    out, imports = process.communicate()
    assert [line.split("  ")[-1].strip() for line in out.splitlines()[:3]] == [
        "1, busy 29% of the time",
        "7",
        "1.73",
    ]
    assert "sdcp.protocol.capacity" in imports
    assert "torch" not in imports and "transformers" not in imports


def test_missing_inputs_are_a_usage_error(shell):
    process = shell.start("plan", "--pass", 10, "--streams", 0)
    assert "give --draft-step and --acceptance, or a MODEL" in process.communicate()[1]
    assert process.returncode == 2


def test_it_says_when_speculation_will_not_pay(plan):
    assert plan({"--delay": 60}).startswith("Speculation will not pay")
    found = json.loads(plan({"--delay": 60}, "--json"))
    assert not found["pays"] and found["speed_up"] < 1 and found["alone_tokens_per_s"] == 100


def test_times_can_come_in_several_flags(plan):
    assert plan({"--pass": "16=20"}, "--pass=1=10", "--pass=8=10") == plan({})


def test_it_says_where_it_guesses_and_where_the_router_would_not_draft(plan):
    assert json.loads(plan({}, "--json"))["notes"] == []
    assert "measuring 5 rows" in plan({"--pass": "1=10,4=10"})
    assert "always_speculate" in plan({"--pass": "1=10,2=14,64=200"})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"--acceptance": "80"}, "--acceptance must be from 0 to 1, not 80"),
        ({"--acceptance": "nan"}, "--acceptance must be"),
        ({"--delay": "-1"}, "--delay must be"),
        ({"--overhead": "inf"}, "--overhead must be"),
        ({"--streams": "0"}, "--streams must be"),
        ({"--m-max": "65"}, "--m-max must be from 1 to 64"),
        ({"--pass": "1=10ms"}, "--pass takes ROWS=MS, .* not '1=10ms'"),
        ({"--pass": "0"}, "milliseconds of --pass"),
        ({"--pass": "0=10,4=10"}, "rows of --pass"),
        ({"--pass": "4=10,4=11"}, "two times for 4 rows"),
        ({"--draft-step": "1,8=2"}, "--draft-step has several times"),
        ({"--draft-step": ""}, "--draft-step takes"),
        ({"--streams": "9"}, "--pass needs a time for 18 rows"),
    ],
)
def test_bad_input_is_named(plan, changes, cause):
    with pytest.raises(SdcpError, match=cause):
        plan(changes)


@pytest.mark.full
def test_it_measures_what_is_not_given_and_prints_flags_that_repeat_the_plan(shell, target):
    (shell.folder / "prompts").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo")
    models = [target, "--draft", target, "--prompts", "prompts", "--streams", 2]
    found = json.loads(shell.run("plan", *models, "--m-max", 3, "--delay", 1, "--json"))
    words = found.pop("flags").split()
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert [each.partition("=")[0] for each in flags["--pass"].split(",")] == ["2", "4", "6", "8"]
    assert 0.7 < float(flags["--acceptance"]) <= 1 and float(flags["--overhead"]) > 0
    assert json.loads(shell.run("plan", *words, "--json")) == found

    given = "--draft-step 0.5 --acceptance 0.25 --overhead 3.0"
    last = shell.run("plan", "--target", target, *given.split()).splitlines()[-1]
    assert "sdcp plan --pass 1=" in last and given in last
    assert "only a draft model can be measured" in shell.refusal("plan", target)
    assert not shell.leftovers()


def test_a_file_of_prompts(tmp_path):
    path = tmp_path / "prompts"
    path.write_bytes("\ufeffa\u2028b\r\n \rc".encode())
    assert read_prompts(path) == {1: "a\u2028b", 3: "c"}
    for data, cause in [
        ("a".encode("utf-16"), "not UTF-8"),
        ("a".encode("utf-16-le"), "UTF-16"),
        (b"\n", "needs 1 to 256 prompts"),
        (b"a\n" * 257, "not 257"),
        (b"a" * (2**20 + 1), "over 1,048,576 bytes"),
    ]:
        path.write_bytes(data)
        with pytest.raises(SdcpError, match=cause):
            read_prompts(path)
