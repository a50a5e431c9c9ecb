"""What stored KV saves, and what publishing it costs.

.ci/servers && python -m bench.kv [levels] [failover] [publishing] [--prefix 1500] [--runs 3]

The network level is Valkey on loopback. The disk's files are dropped from the page cache first.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from random import Random

from bench import served
from bench.e2e import measure
from bench.failover import pause_s, wait_for_verifiers
from bench.measure import drop_from_page_cache, hardware, print_table, ratio, spread
from bench.workload import Prompt, load_prompts, parser, run_main
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer, locate

_ENDING_TOKENS = 8
_FLUSH_S = 5
_NO_ENGINE_LEVEL = "prefix_tokens = 0"


def both_roles(setting: str) -> str:
    return f"[verifier]\n{setting}\n[drafter]\n{setting}\n"


def text(prompts: list[Prompt], length: int, seed: int) -> list[int]:
    """The prompts' own tokens in a new order, so that no two seeds begin alike."""
    return Random(seed).choices([token for each in prompts for token in each.tokens], k=length)


def levels(options: argparse.Namespace, flags: list[str], prompts: list[Prompt]) -> None:
    from tests.support.servers import Valkey

    prefixes = [text(prompts, options.prefix, seed) for seed in range(options.runs)]
    times: dict[str, list[float]] = {}

    def ask(server: served.Server, level: str, prefix: list[int]) -> None:
        ending = text(prompts, _ENDING_TOKENS, 1000 + sum(map(len, times.values())))
        times.setdefault(level, []).append(server.complete(prefix + ending, 2).first_token_s)

    with tempfile.TemporaryDirectory() as folder, Valkey(Path(folder)) as valkey:
        objects = Path(folder, "objects")
        disk = f'disk_bytes = {16 << 30}\ndisk_dir = "{objects}"\n'
        network = "".join(f'{key} = "{value}"\n' for key, value in valkey.options.items())
        with served.serve(flags, f"[cache]\n{disk}{network}") as server:
            for prefix in prefixes:
                ask(server, "cold", prefix)
                time.sleep(_FLUSH_S)
                ask(server, "engine", prefix)
        with served.serve(flags, f"{both_roles(_NO_ENGINE_LEVEL)}[cache]\n{network}") as server:
            for prefix in prefixes:
                ask(server, "network", prefix)
                ask(server, "shared memory", prefix)
        with served.serve(flags, f"{both_roles(_NO_ENGINE_LEVEL)}[cache]\n{disk}") as server:
            for prefix in prefixes:
                drop_from_page_cache(objects)
                ask(server, "disk", prefix)
    print_table(
        ["KV from", "first token, s", "against cold"],
        (
            [level, spread(times[level]), f"{ratio(times['cold'], times[level]):.1f}"]
            for level in ("cold", "engine", "shared memory", "disk", "network")
        ),
    )


def failover(options: argparse.Namespace, flags: list[str], prompts: list[Prompt]) -> None:
    prompt = text(prompts, options.prefix, 0)
    flags = [*flags, "--processes", "--verifiers", "2"]
    pauses = {}
    for publish in ("true", "false"):  # in turn: four verifiers at once need too much memory
        with served.serve(flags, both_roles(f"{_NO_ENGINE_LEVEL}\npublish_kv = {publish}")) as s:
            pauses[publish] = [
                pause_s(s, wait_for_verifiers(s), prompt) for _ in range(options.runs)
            ]
    print_table(
        ["failover pause with target_kv, s", "without, s", "ratio"],
        [[spread(pauses["true"]), spread(pauses["false"]), ratio(pauses["false"], pauses["true"])]],
    )


def publishing(options: argparse.Namespace, flags: list[str], prompts: list[Prompt]) -> None:
    with ExitStack() as stack:
        contenders = {
            publish: stack.enter_context(
                served.serve(flags, both_roles(f"publish_kv = {publish}"))
            ).complete
            for publish in ("true", "false")
        }
        results = measure(contenders, prompts, options.tokens)
    on, off = ([runs[publish].tokens_per_s for _, runs in results] for publish in contenders)
    print_table(["decoding speed while publishing, against not"], [[f"{ratio(on, off):.3f}"]])


def main() -> None:
    parts = {part.__name__: part for part in (levels, failover, publishing)}
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="*", default=list(parts))
    arguments.add_argument("--prefix", type=int, default=1500)
    arguments.add_argument("--runs", type=int, default=3)
    options = arguments.parse_args()
    if unknown := set(options.parts) - set(parts):
        raise SdcpError(f"{unknown.pop()} is none of {', '.join(parts)}")
    tokenizer = Tokenizer.load(locate(options.target))
    prompts = load_prompts(options.prompts, options.per_category, tokenizer)
    print(hardware())
    for name in options.parts:
        parts[name](options, ["--target", options.target, "--draft", options.draft], prompts)


if __name__ == "__main__":
    run_main(main)
