"""The prompts of a benchmark, and the record of one generation."""

import argparse
import itertools
import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sdcp.config.settings import DEFAULT_DRAFT, DEFAULT_TARGET
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer

_BURST_S = 0.005  # a server may send each token of a round as an event of its own


class Prompt(NamedTuple):
    category: str
    tokens: list[int]
    schema: object = None


class Run(NamedTuple):
    """For each delivery of tokens: the seconds since the request, and how many tokens came."""

    deliveries: list[tuple[float, int]]
    cached: int = 0  # prompt tokens whose KV the server already had

    @property
    def first_token_s(self) -> float:
        return self.deliveries[0][0]

    @property
    def decoded(self) -> int:
        return sum(count for _, count in self.deliveries[1:])

    @property
    def decode_s(self) -> float:
        return self.deliveries[-1][0] - self.first_token_s

    @property
    def tokens_per_s(self) -> float:
        """Tokens after the first delivery, over the time after it."""
        return self.decoded / self.decode_s

    @property
    def tokens(self) -> int:
        return sum(count for _, count in self.deliveries)

    @property
    def total_s(self) -> float:
        return self.deliveries[-1][0]

    def steady(self) -> "Run":
        """This run with all up to the end of the second round as its first delivery.

        Some servers have the draft model read the prompt only after the first token has left.
        That is prefill, and must not count against their decoding.
        """
        times_s = [at_s for at_s, _ in self.deliveries]
        ended = 0
        for _ in range(2):
            if ended < len(times_s):
                ended = bisect_right(times_s, times_s[ended] + _BURST_S)
        head = Run(self.deliveries[:ended])
        return Run([(head.total_s, head.tokens), *self.deliveries[ended:]], self.cached)


Generate = Callable[[list[int], int], Run]  # from a prompt and a limit on new tokens


def overall_rate(runs: Iterable[Run]) -> float:
    runs = list(runs)
    return sum(run.decoded for run in runs) / sum(run.decode_s for run in runs)


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    arguments.add_argument("--target", default=DEFAULT_TARGET)
    arguments.add_argument("--draft", default=DEFAULT_DRAFT)
    arguments.add_argument(
        "--prompts",
        type=Path,
        default=Path(__file__).with_name("prompts.jsonl"),
        help="JSON lines with `category` and `turns`, as in Spec-Bench",
    )
    arguments.add_argument("--per-category", type=int, default=1, help="the first so many of each")
    arguments.add_argument("--tokens", type=int, default=64, help="new tokens at most")
    return arguments


def load_prompts(path: Path, per_category: int, tokenizer: Tokenizer) -> list[Prompt]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise SdcpError(f"cannot read the prompts in {path}: {error}") from None
    prompts = []
    taken: Counter[str] = Counter()
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            match json.loads(line):
                case {"category": str(category), "turns": [str(text), *_], **rest}:
                    pass
                case _:
                    raise ValueError("it needs a `category` and a list of `turns`")
        except ValueError as error:
            raise SdcpError(f"{path}, line {number}: {error}") from None
        taken[category] += 1
        if taken[category] <= per_category:
            chat = [{"role": "user", "content": text}]
            templated = tokenizer.has_chat_template
            tokens = tokenizer.encode_chat(chat) if templated else tokenizer.encode(text)
            prompts.append(Prompt(category, tokens, rest.get("schema")))
    if not prompts:
        raise SdcpError(f"{path} holds no prompts")
    return prompts


def prompt_of_length(prompts: Sequence[Prompt], length: int, number: int = 0) -> list[int]:
    """Prompts joined to exactly `length` tokens. It ends as prompt `number` does, for an answer.

    The others come first, once each if they suffice, since repeated text is easy to draft.
    """
    number %= len(prompts)
    last = prompts[number].tokens[-length:]
    others = [*prompts[number + 1 :], *prompts[: number + 1]]
    filler = itertools.cycle(token for prompt in others for token in prompt.tokens)
    return [*itertools.islice(filler, length - len(last)), *last]


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except SdcpError as error:
        raise SystemExit(f"error: {error}") from None
