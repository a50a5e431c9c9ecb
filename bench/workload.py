"""The prompts of a benchmark, and the record of one generation."""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from sdcp.config.settings import DEFAULT_DRAFT, DEFAULT_TARGET
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer


class Prompt(NamedTuple):
    category: str
    tokens: list[int]
    schema: object = None


class Run(NamedTuple):
    """For each delivery of tokens: the seconds since the request, and how many tokens came."""

    deliveries: list[tuple[float, int]]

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


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except SdcpError as error:
        raise SystemExit(f"error: {error}") from None
