"""One stream's speed in writing a file again, with a `prediction` and with no drafter.

python -m bench.prediction [--target MODEL] [--draft DRAFT] [--files N] [--runs N] [--edited SHARE]

The model writes each file from a description, and no prompt holds the file. It then writes it
again, and must give the same text each time. The `edited` prediction stands for the file before
some edits: a share of its lines, drawn with a fixed seed, in turn has a word changed, is missing,
or follows a line that the output lacks. The `unrelated` prediction is the source of measure.py.
A time is that of the whole request, with the prompt's KV cached for every contender.
"""

import argparse
import random
import re
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench import measure, served
from bench.client import connect
from bench.measure import hardware, interleave, print_table, ratio, spread
from bench.workload import run_main
from sdcp.config.settings import DEFAULT_TARGET, SUFFIX
from sdcp.errors import SdcpError

_ALONE = "no drafter"
_WORD = re.compile(r"\w+")
_FILES = {
    "python": "a Python module with a class Inventory that can add and remove items, report "
    "the total value, list the items that are low in stock, and save to and load "
    "from a JSON file",
    "javascript": "a JavaScript file for an Express server with routes that list, create, "
    "update and delete notes, which it keeps in memory",
    "html": "an HTML page for a bakery, with a navigation bar, a table of opening hours "
    "and a contact form",
    "c": "a C file that implements a queue of integers as a linked list, with "
    "functions to create it, push, pop, print it and free it",
    "sql": "an SQL file that creates the tables of a lending library: authors, books, "
    "members, loans and fines, with keys and indexes",
    "yaml": "a Docker Compose file with a web application, a worker, PostgreSQL, Redis "
    "and nginx, with volumes and health checks",
}


class Written(NamedTuple):
    """One request's text, and what it took."""

    text: str
    seconds: float
    tokens: int
    accepted: int
    rejected: int


def before_edits(text: str, share: float, seed: int, foreign: Sequence[str]) -> str:
    """`text` with an edit undone in `share` of the lines that have a word, and in at least one.

    Words and lines that the text lacks are taken from the `foreign` lines.
    """
    draw, lines = random.Random(seed), text.splitlines(keepends=True)
    worded = [number for number, line in enumerate(lines) if _WORD.search(line)]
    others = [line.strip() for line in foreign if _WORD.search(line)]
    chosen = draw.sample(worded, min(len(worded), max(1, round(share * len(worded)))))
    for turn, number in enumerate(chosen, seed):
        line = lines[number]
        if turn % 3 == 0:
            word = draw.choice(list(_WORD.finditer(line)))
            former = draw.choice(sorted(set(_WORD.findall(" ".join(others))) - {word[0]}))
            lines[number] = line[: word.start()] + former + line[word.end() :]
        elif turn % 3 == 1:
            lines[number] = ""
        else:
            indent = line[: len(line) - len(line.lstrip())]
            lines[number] = f"{indent}{draw.choice(others)}\n{line}"
    return "".join(lines)


def write(server: served.Server, file: str, max_tokens: int, **members: object) -> Written:
    messages = [{"role": "user", "content": f"Write {_FILES[file]}. Reply with the file only."}]
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **members}
    with connect(server.key) as client:
        began = time.perf_counter()
        response = client.post(f"{server.url}/v1/chat/completions", json=body)
        seconds = time.perf_counter() - began
    if response.is_error:
        raise SdcpError(f"the server answered {response.status_code}: {response.text}")
    reply = response.json()
    drafted = reply["usage"]["completion_tokens_details"]
    return Written(
        reply["choices"][0]["message"]["content"],
        seconds,
        reply["usage"]["completion_tokens"],
        drafted["accepted_prediction_tokens"],
        drafted["rejected_prediction_tokens"],
    )


def rewrite(
    server: served.Server, file: str, max_tokens: int, share: float, seed: int, runs: int
) -> dict[str, list[Written]]:
    """Has the model write one file, and then every contender write it again."""
    ask = partial(write, server, file, max_tokens)
    text, unrelated = ask().text, Path(measure.__file__).read_text(encoding="utf-8")
    edited = before_edits(text, share, seed, unrelated.splitlines())
    contenders = [
        (_ALONE, partial(ask, sdcp={"drafters": []})),
        *(
            (f"{name} prediction", partial(ask, prediction={"type": "content", "content": content}))
            for name, content in (("edited", edited), ("exact", text), ("unrelated", unrelated))
        ),
        ("no prediction", ask),
    ]
    samples = interleave(dict(contenders[:: -1 if seed % 2 else 1]), runs, warmups=0)
    for name, written in samples.items():
        if any(each.text != text for each in written):
            raise SdcpError(f"the output with {name} differs from the first")
    return {name: samples[name] for name, _ in contenders}


def main() -> None:
    arguments = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    arguments.add_argument("--target", default=DEFAULT_TARGET)
    arguments.add_argument("--draft", default=SUFFIX)
    arguments.add_argument("--tokens", type=int, default=512, help="of a file at most")
    arguments.add_argument("--files", type=int, default=4, choices=range(1, len(_FILES) + 1))
    arguments.add_argument("--runs", type=int, default=1, help="of each contender for each file")
    arguments.add_argument("--edited", type=float, default=0.1, help="the share of lines")
    options = arguments.parse_args()
    if min(options.runs, options.tokens) < 1 or not 0 < options.edited <= 1:
        arguments.error("--runs and --tokens must be positive, and --edited in (0, 1]")
    results: dict[str, list[Written]] = defaultdict(list)
    print(hardware())
    with served.serve(["--target", options.target, "--draft", options.draft]) as server:
        for seed, file in enumerate([*_FILES][: options.files]):
            runs = rewrite(server, file, options.tokens, options.edited, seed, options.runs)
            for name, written in runs.items():
                results[name] += written
            times = ", ".join(f"{name} {each[0].seconds:.1f} s" for name, each in runs.items())
            print(f"{file}, {runs[_ALONE][0].tokens} tokens: {times}", file=sys.stderr)
    alone_s = [each.seconds for each in results[_ALONE]]
    rows = [
        [
            name,
            f"{spread([each.tokens / each.seconds for each in written]):.1f}",
            f"{spread([each.accepted / each.tokens for each in written]):.0%}",
            spread([each.rejected / each.tokens for each in written]),
            ratio(alone_s, [each.seconds for each in written]),
        ]
        for name, written in results.items()
    ]
    print_table(["request", "tokens/s", "from drafts", "rejected for each token", "speed-up"], rows)


if __name__ == "__main__":
    run_main(main)
