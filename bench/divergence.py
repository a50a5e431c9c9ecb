"""How far sdcp's logits, and llama.cpp's, are from those of a GGUF file's weights in float32.

python -m bench.divergence --target FILE.gguf [--prompts FILE] [--llama-server PATH]

The reference is transformers in float32, on weights that the gguf package has dequantised. The
measure is KL(reference || engine) at each token of llama.cpp's greedy answers.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from bench.measure import hardware, print_table, ratio
from bench.peers import dequantised
from bench.peers.llama_build import server_program
from bench.peers.llama_logits import CONTEXT, LlamaModel
from bench.workload import load_prompts, parser, run_main
from sdcp.engine.base import EngineOptions, Job, Scorer
from sdcp.engine.load import load
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer, locate

_LONGEST_PROMPT = 128  # a longer one loses its middle

Rows = NDArray[np.float32]
Score = Callable[[int, Sequence[int], int], Rows]  # as `LlamaModel.score`


def divergence(reference: Rows, logits: Rows) -> NDArray[np.float64]:
    """KL(reference || logits) of each row, in nats."""
    log_p, log_q = (torch.tensor(rows).double().log_softmax(-1) for rows in (reference, logits))
    return (log_p.exp() * (log_p - log_q)).sum(-1).numpy()


def greedy(score: Score, stop: Collection[int], prompt: list[int], tokens: int) -> list[int]:
    """The model's answer to a prompt."""
    answer = [int(score(0, prompt, 1).argmax())]
    while len(answer) < tokens and answer[-1] not in stop:
        answer.append(int(score(len(prompt) + len(answer) - 1, answer[-1:], 1).argmax()))
    return answer


def in_one_pass(score: Score, prompt: list[int], answer: list[int]) -> Rows:
    """The logits before each token of the answer, as prefill computes them."""
    return score(0, prompt + answer[:-1], len(answer))


def token_by_token(score: Score, prompt: list[int], answer: list[int]) -> Rows:
    """The logits before each token of the answer, as decoding computes them."""
    first = score(0, prompt, 1)
    rest = [score(start, [token], 1) for start, token in enumerate(answer[:-1], len(prompt))]
    return np.concatenate([first, *rest])


def _ours(scorer: Scorer, start: int, tokens: Sequence[int], rows: int) -> Rows:
    return np.asarray(scorer.score([Job(0, start, tokens, rows)]))


def references(file: Path, texts: Sequence[tuple[list[int], list[int]]]) -> list[Rows]:
    """The float32 logits before each token of the answers in these (prompt, answer) pairs."""
    model = dequantised.load(file)
    with torch.inference_mode():
        return [
            model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer))
            .logits[0]
            .numpy()
            for prompt, answer in texts
        ]


def _shortened(prompt: list[int]) -> list[int]:
    half = _LONGEST_PROMPT // 2
    return prompt if len(prompt) <= _LONGEST_PROMPT else prompt[:half] + prompt[-half:]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--llama-server", type=Path, help="the program beside libllama.so")
    options = arguments.parse_args()
    if not 0 < options.tokens <= CONTEXT - _LONGEST_PROMPT:
        arguments.error(f"--tokens must be from 1 to {CONTEXT - _LONGEST_PROMPT}")
    file = locate(options.target)
    if not file.is_file():
        raise SdcpError(f"{options.target} is not a GGUF file")
    tokenizer = Tokenizer.load(file)
    loaded = load_prompts(options.prompts, options.per_category, tokenizer)
    prompts = [_shortened(prompt.tokens) for prompt in loaded]
    print(hardware())
    ours = partial(_ours, load(file, EngineOptions(device="cpu")))
    theirs = LlamaModel(server_program(options.llama_server), file).score
    texts = [(p, greedy(theirs, tokenizer.stop_tokens, p, options.tokens)) for p in prompts]
    exact = references(file, texts)
    rows = []
    for label, way in (("in one pass", in_one_pass), ("token by token", token_by_token)):
        by_answer = [
            [divergence(rows, way(score, *text)) for rows, text in zip(exact, texts, strict=True)]
            for score in (ours, theirs)
        ]
        means = [np.concatenate(each).mean() for each in by_answer]
        paired = ratio(*([answer.mean() for answer in each] for each in by_answer))
        rows.append([label, *(f"{mean:.2e}" for mean in means), means[0] / means[1], paired])
    print(
        f"Mean KL divergence over {sum(map(len, exact))} tokens of {len(texts)} answers, in nats."
    )
    print_table(["", "sdcp", "llama.cpp", "sdcp over llama.cpp", "the same by answer"], rows)


if __name__ == "__main__":
    run_main(main)
