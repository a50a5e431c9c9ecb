"""lm-evaluation-harness gives the same scores through `sdcp serve` as through transformers."""

import json

import pytest

from sdcp.models import Tokenizer, locate
from tests.support.commands import ROOT, Served, Shell

pytestmark = [pytest.mark.full, pytest.mark.models]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOGLIKELIHOOD_TOLERANCE = 2e-3  # for the sum over a continuation, or over a whole text
PERPLEXITY_TOLERANCE = 1e-4  # relative
OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
# Runs the harness's command once for each list of arguments, so that it is imported only once.
# It is kept from indexing its own tasks, which takes ten seconds each time.
COMMANDS = """
import functools, json, sys
from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks import TaskManager
TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
for sys.argv[1:] in json.loads(sys.argv[1]):
    cli_evaluate()
"""

INSTRUCTION = "Each of these questions has one right answer, which is a word or a short phrase.\n"
QUESTIONS = [
    ("Which city is the capital of France?", ["Paris", "Lyon", "Zürich"], 0),
    ("What do bees make?", ["wool", "honey", "glass bottles"], 1),
    ("How many legs has a spider?", ["two", "eleven", "eight"], 2),
    ("What is 17 times 23?", ["381", "391", "401"], 1),
    ("Which of these is Japanese for a cat?", ["犬", "猫", "🐈"], 1),
    ("What does water turn into when it freezes?", ["ice", "steam", "salt"], 0),
]
TEXTS = [
    "The ferry left at dawn, with two vans and a crate of lemons on board. By noon the wind had "
    "turned, and the captain chose to wait behind the island until the sea was calm again.",
    "def mean(values):\n    return sum(values) / len(values)\n\n\nprint(mean([1, 2, 3]))\n",
    "Un café coûte 3 € près de la gare — 東京では四百円ぐらいです。",
]
TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_text": INSTRUCTION + "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "texts": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "byte_perplexity"}],
    },
}
DOCUMENTS = {
    "choices": [{"question": q, "choices": each, "answer": right} for q, each, right in QUESTIONS],
    "texts": [{"text": text} for text in TEXTS],
}


def write_tasks(folder):
    for name, task in TASKS.items():
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(each) + "\n" for each in DOCUMENTS[name]))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        described = {"task": name, "test_split": "test"} | source | task
        (folder / f"{name}.yaml").write_text(json.dumps(described))
    return ",".join(str(folder / f"{name}.yaml") for name in TASKS)


def read_run(folder):
    """The metrics, every log-likelihood, and whether each choice is the greedy continuation."""
    (results,) = folder.rglob("results_*.json")
    answers = {}
    for name in TASKS:
        (samples,) = folder.rglob(f"samples_{name}_*.jsonl")
        lines = samples.read_text().splitlines()
        answers[name] = [each for line in lines for each in json.loads(line)["filtered_resps"]]
    sums = [float(each) for each in (*(pair[0] for pair in answers["choices"]), *answers["texts"])]
    greedy = [pair[1] for pair in answers["choices"]]
    return json.loads(results.read_text())["results"], sums, greedy


def test_the_scores_are_those_of_transformers_with_and_without_cached_kv(tmp_path):
    assert (ROOT / "target/clients/lm_eval").exists(), "lm-eval is not installed: run .ci/clients"
    folder, tasks = locate(MODEL), write_tasks(tmp_path)
    with Shell(tmp_path) as shell:
        api = Served(shell, "--target", MODEL, "--draft", "none").wait(1, patience_s=120)
        served = f"model={MODEL},base_url={api.url}/v1/completions,tokenizer={folder}"
        runs = {
            "transformers": ["hf", f"pretrained={folder},dtype=float32", "--device", "cpu"],
            "cold": ["local-completions", served],
            "cached": ["local-completions", f"{served},num_concurrent=4", "--batch_size", "4"],
        }
        common = ["--tasks", tasks, "--log_samples", "--output_path"]
        commands = [
            ["run", "--model", kind, "--model_args", *rest, *common, str(tmp_path / name)]
            for name, (kind, *rest) in runs.items()
        ]
        environ = dict.fromkeys(OFFLINE, "1") | {
            "HF_HOME": str(tmp_path / "hub"),
            "PYTHONPATH": str(ROOT / "target/clients"),
        }
        harness = shell.python("-c", COMMANDS, json.dumps(commands), environ=environ)
        _, errors = harness.communicate(timeout=240)
        assert harness.returncode == 0, errors
        prompt = Tokenizer.load(folder).encode(f"{INSTRUCTION}Question: Why?")
        usage = api.complete(prompt=prompt, max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 16

    metrics, sums, greedy = read_run(tmp_path / "transformers")
    assert len(sums) == 3 * len(QUESTIONS) + len(TEXTS) and 0 < metrics["choices"]["acc,none"] < 1
    cold = read_run(tmp_path / "cold")
    assert cold[1] == pytest.approx(sums, abs=LOGLIKELIHOOD_TOLERANCE)
    assert cold[2] == greedy
    assert cold[0]["choices"] == metrics["choices"]
    for name in ("word_perplexity,none", "byte_perplexity,none"):
        wanted = metrics["texts"][name]
        assert cold[0]["texts"][name] == pytest.approx(wanted, rel=PERPLEXITY_TOLERANCE)
    assert read_run(tmp_path / "cached") == cold
