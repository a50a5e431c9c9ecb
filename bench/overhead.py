"""What the roles leave of a GPU's speed, on engines that stand in for an H100. It needs no GPU.

python -m bench.overhead [--runs 5] [--streams 1 16 64] [--config TOML]

The loads are the greedy ones of `bench.gpu`, and the engines those of `bench.gpu.stand_in`.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
from safetensors.numpy import save_file

from bench import served
from bench.gpu import serving
from bench.gpu.plan import Load
from bench.gpu.report import Sample, print_costs
from bench.gpu.stand_in import PLAN
from bench.gpu.words import write_tokenizer
from bench.measure import hardware, interleave, print_table, ratio, spread
from bench.workload import run_main
from sdcp.errors import SdcpError

_ENGINES = (
    'engine.factory = "bench.gpu.stand_in:target"\n'
    'draft_engine.factory = "bench.gpu.stand_in:draft"\n'
)
_BASELINE = "one step a pass"


def _write_models(folder: Path) -> None:
    for number, (name, shape) in enumerate([("target", PLAN.target), ("draft", PLAN.draft)]):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(shape.config))
        save_file({"nothing": np.full(1, number, np.float32)}, folder / name / "model.safetensors")
    write_tokenizer([folder / "target", folder / "draft"], PLAN.target.vocab)


def _sample(name: str, server: served.Server, load: Load, random: Random) -> Sample:
    sample = serving.measure(name, server, PLAN, load, random)
    if sample.wrong:
        raise SdcpError(f"{name}: {sample}")
    return sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--streams", type=int, nargs="+", default=PLAN.streams)
    parser.add_argument("--config", default="", help="further settings, for every server")
    options, random = parser.parse_args(), Random(0)
    loads = [Load(n, PLAN.long_context if n > 1 else PLAN.short_context) for n in options.streams]
    print(hardware())
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _write_models(folder)
        set_ups = {
            _BASELINE: ("none", "verifier.multi_step_s = 0\n"),
            "multi-step": ("none", ""),
            "with the drafter": (str(folder / "draft"), ""),
        }
        servers = {}
        for name, (draft, config) in set_ups.items():
            flags = ["--target", str(folder / "target"), "--draft", draft]
            server = served.serve(flags, _ENGINES + config + options.config)
            servers[name] = stack.enter_context(server)
        rows, lines = [], {}
        for load in loads:
            contenders = {n: partial(_sample, n, s, load, random) for n, s in servers.items()}
            samples = interleave(contenders, options.runs, warmups=int(load == loads[0]))
            rates = {name: [each.tokens_per_s for each in runs] for name, runs in samples.items()}
            for name, own in rates.items():
                rows.append([load, name, f"{spread(own):.0f}", ratio(own, rates[_BASELINE])])
                lines[load, name] = samples[name]
    print_table(["streams x prompt", "contender", "tokens/s", f"against {_BASELINE}"], rows)
    print_costs(lines)


if __name__ == "__main__":
    run_main(main)
