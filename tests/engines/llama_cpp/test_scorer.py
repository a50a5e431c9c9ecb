"""The scorer on a real llama.cpp, against transformers."""

import random

import numpy as np
import pytest

from sdcp.engine.base import EngineOptions, Job, SharedKv, UnsupportedModel
from sdcp.engine.llama_cpp.context import Context
from sdcp.engine.llama_cpp.load import load
from sdcp.engine.llama_cpp.scorer import LlamaScorer
from sdcp.engine.spec import EngineSpec
from sdcp.models import describe
from tests.engines.checks import LONG
from tests.engines.serving import LLAMA_FLOAT32
from tests.support.tiny_models import reference_logits

pytestmark = [pytest.mark.full, pytest.mark.llama]

TOLERANCE = 0.02  # llama.cpp looks some activations up in tables of 16 bits


def scorer_of(file, *args, is_drafter=False, **options):
    args = [*(f"--{name}={value}" for name, value in LLAMA_FLOAT32.items()), *args]
    return load(EngineSpec(describe(file), EngineOptions(threads=1, **options), is_drafter, args))


def worst_error(scorer, folder, passes_per_round, rounds=14):
    """Three sequences get random drafts, some longer than any snapshot, and keep a random part."""
    draw, worst = random.Random(3), 0.0
    texts = {n: LONG[: 5 + 20 * n] for n in (1, 2, 3)}
    held = dict.fromkeys(texts, 0)
    for _ in range(rounds):
        drafts = {n: [] for n in texts}
        for _ in range(passes_per_round):
            jobs = []
            for n in draw.sample(sorted(texts), draw.randint(2, 3)):
                more = draw.choice([0, 1, 3, 11]) // passes_per_round
                drafts[n] += [draw.randrange(256) for _ in range(more + (passes_per_round > 1))]
                tokens = (texts[n] + drafts[n])[held[n] :]
                jobs.append(Job(n, held[n], tokens, min(len(tokens), 4), len(texts[n]) - 1))
                held[n] += len(tokens)
            wanted = [
                reference_logits(folder, texts[n] + drafts[n])[-rows:] for n, *_, rows in jobs
            ]
            worst = max(worst, np.abs(scorer.score(jobs) - np.concatenate(wanted)).max())
        for n, draft in drafts.items():
            texts[n] = texts[n] + draft[: draw.randint(0, len(draft))] + [draw.randrange(256)]
            held[n] = min(held[n], len(texts[n]) - 1)
    return worst


@pytest.mark.parametrize("is_drafter", [False, True])
@pytest.mark.parametrize("name", ["dense", "hybrid", "windowed", "moe"])
def test_rollback_gives_the_logits_of_transformers(files, name, is_drafter):
    scorer = scorer_of(files / f"{name}.gguf", "-b 24", "-c 512", is_drafter=is_drafter)
    assert worst_error(scorer, files / name, 3 if is_drafter else 1) < TOLERANCE
    assert isinstance(scorer, SharedKv) == (name in ("dense", "moe"))


def test_a_hybrid_needs_its_checkpoints(files, monkeypatch):
    """The control: a checkpoint that is damaged must show."""
    restore = Context.restore

    def damaged(self, slot, state, partial=False):
        wrong = state.copy()
        wrong[-4096:] = 0  # the end of the last layer's state
        restore(self, slot, wrong, partial)

    monkeypatch.setattr(Context, "restore", damaged)
    assert worst_error(scorer_of(files / "hybrid.gguf"), files / "hybrid", 1) > 10 * TOLERANCE


def test_a_hybrid_rolls_back_after_sitting_out_a_pass_of_its_neighbours(files, monkeypatch):
    def error():
        scorer, texts = scorer_of(files / "hybrid.gguf"), [LONG[n : n + 12] for n in range(3)]
        scorer.score([Job(n, 0, text[:7], 0, 7) for n, text in enumerate(texts)])
        scorer.score([Job(n, 7, text[7:11], 4, 7) for n, text in enumerate(texts)])
        scorer.score([Job(n, 11, texts[n][11:], 1, 11) for n in (0, 2)])
        rows = scorer.score([Job(1, 9, [5], 1, 9)])
        return np.abs(rows - reference_logits(files / "hybrid", [*texts[1][:9], 5])[-1]).max()

    assert error() < TOLERANCE
    monkeypatch.setattr(LlamaScorer, "_must_run_apart", lambda *_: False)
    assert error() > 10 * TOLERANCE


def test_a_window_keeps_what_a_rollback_needs(files, monkeypatch):
    def roll_back():
        """Whether the logits are right, and the number of passes that they took."""
        scorer, passes = scorer_of(files / "windowed.gguf", "-c 256"), []
        scorer.score([Job(2, 0, [1], 0), Job(1, 0, LONG, 0)])
        scorer.release(2)
        scorer.score([Job(3, 0, LONG, 0)])  # it would take the cells behind the other's window
        forward = scorer._llama.forward
        scorer._llama.forward = lambda *args: passes.append(1) or forward(*args)
        rows = scorer.score([Job(1, 60, [9], 1)])
        wanted = reference_logits(files / "windowed", [*LONG[:60], 9])[-1]
        return np.abs(rows - wanted).max() < TOLERANCE, len(passes)

    assert roll_back() == (True, 1)
    monkeypatch.setattr(Context, "share", lambda *_: None)
    assert roll_back() == (True, 2)
    monkeypatch.setattr(LlamaScorer, "_has_window", lambda *_: True)
    assert roll_back() == (False, 1)


def test_blocks_are_shared_outlive_their_sequence_and_move_between_engines(files):
    first, second = (scorer_of(files / "dense.gguf", "-c 256") for _ in range(2))
    wanted = reference_logits(files / "dense", LONG)[-1]

    def continues(scorer, sequence, keys):
        scorer.attach(sequence, 0, keys)
        return np.abs(scorer.score([Job(sequence, 64, LONG[64:], 1)]) - wanted).max() < TOLERANCE

    first.score([Job(1, 0, LONG, 0)])
    for index in range(2):
        first.pin(index, 1, index)
    # Six copies would not fit in its 256 cells.
    assert all(continues(first, sequence, [0, 1]) for sequence in range(2, 8))
    for sequence in range(1, 8):
        first.release(sequence)
    first.score([Job(9, 0, [1] * 256, 0)])
    first.release(9)
    for key in range(2):
        page = memoryview(bytearray(first.block_bytes))
        first.read_block(key, page)
        second.write_block(10 + key, page)
    assert continues(first, 1, [0, 1]) and continues(second, 1, [10, 11])


def test_yarn_stretches_the_context_and_a_cap_cuts_it(files):
    scorer = scorer_of(files / "yarn.gguf")
    rows = scorer.score([Job(0, 0, LONG, len(LONG))])
    assert np.abs(rows - reference_logits(files / "yarn", LONG)).max() < TOLERANCE
    assert (scorer.context, scorer_of(files / "yarn.gguf", max_model_len=50).context) == (128, 50)


def test_arguments_reach_llama_cpp(files):
    plain = scorer_of(files / "dense.gguf")
    small = scorer_of(files / "dense.gguf", "-ctk q8_0", "-ctv=q8_0", "-fa on", "-np 3", "-c 512")
    assert small.block_bytes < plain.block_bytes / 3 and small.kv_layout != plain.kv_layout
    assert (small.max_sequences, small.blocks * small.block_tokens) == (3, 512)
    assert small.precision == "llama.cpp cpu kv=q8_0/q8_0 fa=on"


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        (["--temp 1"], {}, "--temp is none of --n-gpu-layers"),
        (["-ctk q3"], {}, "invalid choice: 'q3'"),
        (["-np 129"], {}, "at most 128"),
        (["-ngl 9"], {}, "finds no GPU"),
        ([], {"device": "cuda"}, "finds no GPU"),
        (["-ctv q8_0"], {}, "cannot load .*flash"),
    ],
)
def test_a_refusal_names_its_cause(files, args, options, cause):
    with pytest.raises(UnsupportedModel, match=cause):
        scorer_of(files / "dense.gguf", *args, **options)
