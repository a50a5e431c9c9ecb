"""SmolLM2-135M on both engines, through the whole protocol, against the built-in engine."""

import json
import os
import shutil
import signal

import pytest

from sdcp import LLM, Params
from sdcp.models import Tokenizer, locate
from tests.engines.checkpoints import SIZES
from tests.engines.checks import SEEDED, ask, metric, rows_for, together
from tests.engines.serving import VLLM_ARGS, EngineShell, engine_flags
from tests.support import llama_cpp, reference
from tests.support.tiny_models import tiny_model

pytestmark = [pytest.mark.full, pytest.mark.models, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Name three rivers, and say where each one ends."}]
TOKENS = 20
NEAR_TIE = 0.02


@pytest.fixture(scope="module")
def expected():
    """The prompt, and for each way to sample, what the built-in engine answers."""
    prompt = Tokenizer.load(locate(MODEL)).encode_chat(QUESTION)
    with LLM(MODEL, "none") as llm:
        ways = [{"temperature": 0}, SEEDED]
        params = [Params(max_tokens=TOKENS, ignore_eos=True, **way) for way in ways]
        answers = [llm.generate(prompt, each).token_ids for each in params]
    return prompt, list(zip(ways, answers, strict=True))


ENGINES = [
    pytest.param("llama.cpp", marks=pytest.mark.llama),
    pytest.param("vllm", marks=pytest.mark.vllm),
]


@pytest.fixture(scope="module", params=ENGINES)
def served(request, tmp_path_factory):
    """Two verifiers, the model itself as a drafter on the same engine, and a wrong drafter."""
    folder = tmp_path_factory.mktemp("smollm")
    target = shutil.copytree(locate(MODEL), folder / "good")
    wrong = tiny_model(folder / "wrong", vocab=49152, context=512, **SIZES)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(target / name, wrong)
    draft_args, args = engine_flags(VLLM_ARGS, "--draft-engine-arg"), {"max_model_len": 512}
    if request.param == "llama.cpp":
        llama_cpp.convert([target, wrong])
        target, wrong = (each.with_suffix(".gguf") for each in (target, wrong))
        draft_args, args = [], {"ctx_size": 4096}
    with EngineShell(folder, request.param) as shell:
        drafts = ["--draft", target, "--draft", wrong, "--draft-dtype", "float32", *draft_args]
        flags = ["--engine", request.param, "--verifiers", 2, "--processes", *drafts]
        flags += ["--set", "drafter.suffix=false"]
        yield shell, shell.serve(target, *flags, instances=4, **args), str(target), str(wrong)


def assert_equal_up_to_a_near_tie(prompt, way, ids, wanted):
    at = next(
        (n for n, pair in enumerate(zip(ids, wanted, strict=True)) if len(set(pair)) > 1), None
    )
    if at is not None:
        scores = rows_for(locate(MODEL), prompt, wanted)[at].astype(float)
        if "seed" in way:
            key = reference.coupled_key(way["seed"], prompt)
            scores = scores / way["temperature"] + reference.gumbel_noise(key, at, len(scores))
        gap = abs(scores[ids[at]] - scores[wanted[at]])
        print(f"the outputs part at token {at}, where two choices are {gap:.5f} apart")
        assert gap < NEAR_TIE


def test_the_output_is_the_built_in_engines_with_any_drafter(served, expected):
    (_, api, good, wrong), (prompt, answers) = served, expected
    for drafters, accepts in (([good], True), ([wrong], False), ([], False)):
        control = {"drafters": drafters}
        calls = (lambda w=way, c=control: ask(api, prompt, TOKENS, c, **w) for way, _ in answers)
        for choice, (way, wanted) in zip(together(*calls), answers, strict=True):
            assert_equal_up_to_a_near_tie(prompt, way, choice["ids"], wanted)
            assert bool(choice["sdcp"]["drafted"]) == bool(drafters)
            assert (choice["sdcp"]["accepted"] > TOKENS / 2) == accepts


def test_penalties_and_a_grammar_hold(served, expected):
    (_, api, good, _), (prompt, answers) = served, expected
    params = {"temperature": 0, "frequency_penalty": -2.0}
    with LLM(MODEL, "none") as llm:
        wanted = llm.generate(prompt, Params(max_tokens=TOKENS, ignore_eos=True, **params))
    assert ask(api, prompt, TOKENS, {"drafters": [good]}, **params)["ids"] == wanted.token_ids
    assert wanted.token_ids != answers[0][1]
    schema = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    schema["additionalProperties"] = False
    form = {"type": "json_schema", "json_schema": {"name": "river", "schema": schema}}
    body = {"messages": QUESTION, "max_tokens": 30, "temperature": 0, "response_format": form}
    reply = api.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    assert type(json.loads(reply["choices"][0]["message"]["content"])["wet"]) is bool


def test_conformance(served):
    shell, api, *_ = served
    first = {each["role"]: each["uri"] for each in reversed(api.roster())}
    subjects = ["--verifier", first["verifier"], "--drafter", first["drafter"]]
    process = shell.start("conformance", "--state-dir", api.state, *subjects, "--json", "-")
    out, errors = process.communicate()
    checks = [check for subject in json.loads(out)["subjects"] for check in subject["checks"]]
    assert [check for check in checks if check["outcome"] == "fail"] == []
    assert process.returncode == 0 and len(checks) > 50, errors


def test_a_verifier_that_is_killed_in_mid_stream_leaves_equal_output(served, expected):
    (_, api, *_), (prompt, answers) = served, expected
    way, wanted = answers[1]
    body = {"prompt": prompt, "max_tokens": TOKENS, "stream": True, "ignore_eos": True, **way}
    ids = []
    with api.http.stream(
        "POST", "/v1/completions", json=body | {"sdcp": {"tokens": True, "drafters": []}}
    ) as response:
        for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
            if not ids:
                (holder,) = [each["uri"] for each in api.alive() if each["sessions"]]
                os.kill(api.pids()[holder], signal.SIGKILL)
            (choice,) = json.loads(line.removeprefix("data: "))["choices"]
            ids += [token["id"] for token in choice["sdcp"].get("tokens", ())]
    assert_equal_up_to_a_near_tie(prompt, way, ids, wanted)
    assert metric(api, "sdcp_failovers_total") == 1
