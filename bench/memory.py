"""The memory that `sdcp serve` holds, without KV, against the size of its models' files.

python -m bench.memory [--target M] [--draft M]

It is read after a request that fills a pass of prefill, so that working buffers count.
"""

from pathlib import Path

import psutil

from bench import served
from bench.contenders import NO_PROMPT_CACHE
from bench.measure import hardware, print_table
from bench.workload import load_prompts, parser, prompt_of_length, run_main
from sdcp.config.settings import Settings
from sdcp.engine.base import EngineOptions, SharedKv
from sdcp.engine.load import load
from sdcp.models import Checkpoint, Tokenizer, locate

_PROMPT_TOKENS = 256


def kv_bytes_per_token(model: Path, options: EngineOptions) -> float:
    """What a position of KV takes, as the engine itself lays it out."""
    scorer = load(model, options)
    assert isinstance(scorer, SharedKv)
    return scorer.block_bytes / scorer.block_tokens


def main() -> None:
    options = parser(__doc__).parse_args()
    defaults = Settings()
    models = [(locate(options.target), defaults.engine)]
    if options.draft not in ("none", "suffix"):
        models.append((locate(options.draft), defaults.draft_engine))
    prompts = load_prompts(options.prompts, options.per_category, Tokenizer.load(models[0][0]))
    print(hardware())
    flags = ["--target", options.target, "--draft", options.draft]
    with served.serve(flags, NO_PROMPT_CACHE) as server:
        run = server.complete(prompt_of_length(prompts, _PROMPT_TOKENS), options.tokens)
        process = psutil.Process(server.pid)
        resident = sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
    kv = (_PROMPT_TOKENS + run.tokens) * sum(kv_bytes_per_token(*model) for model in models)
    files = sum(file.stat().st_size for path, _ in models for file in Checkpoint(path).weight_files)
    sizes = {"the files": files, "resident": resident, "without the request's KV": resident - kv}
    rows = ([name, f"{size / 1e6:,.0f}", size / files] for name, size in sizes.items())
    print_table(["", "MB", "against the files"], rows)


if __name__ == "__main__":
    run_main(main)
