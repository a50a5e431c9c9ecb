"""Turns a request's prompts into tokens."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

from sdcp.frontend.chat.model import format_of
from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Conversation, Json, Message, Prompt, Request
from sdcp.models import Tokenizer
from sdcp.router.request import BadRequest

_SLICE_CHARS = 64 << 10
_UNCOUNTED_CHARS = 256 << 10
MAX_OVERLONG_CHARS = 1 << 20  # of a prompt that is far too long, and is only counted or truncated


class PromptTooLong(BadRequest):
    """A prompt leaves the model's context no room for an answer."""

    def __init__(self, prompt: Prompt, tokens: str, context: int) -> None:
        super().__init__(
            f"the prompt is too long: it has {tokens} tokens, and the model's maximum "
            f"context length is {context} tokens, the answer included"
        )
        self.param = "messages" if isinstance(prompt, Conversation) else "prompt"


def encode(prompt: Prompt, tokenizer: Tokenizer, tools: Sequence[Json] = ()) -> list[int]:
    """A prompt's tokens. A conversation goes through the chat template, along with `tools`."""
    if not isinstance(prompt, Conversation):
        return tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    return format_of(tokenizer).encode(prompt, tools)


def encode_all(
    request: Request,
    tokenizer: Tokenizer,
    tools: Sequence[Json],
    context: int,
    may_overflow: bool = False,
) -> list[list[int]]:
    """The tokens of each prompt. One that is far too long is refused before it is tokenized."""
    limit = request.truncate
    if limit == -1:
        limit = context - (request.params.max_tokens != 0)
    uncounted = MAX_OVERLONG_CHARS if may_overflow or limit else _UNCOUNTED_CHARS
    texts = ["\n".join(_texts(prompt, tools)) for prompt in request.prompts]
    for prompt, text in zip([*request.prompts, ""], [*texts, request.suffix], strict=True):
        if len(text) > uncounted and _far_too_long(text, tokenizer, context):
            raise PromptTooLong(prompt, f"over {context}", context)
    if request.suffix:
        return _with_suffix(request, tokenizer, context)
    return [_encode_one(prompt, request, tokenizer, tools, limit) for prompt in request.prompts]


def _encode_one(
    prompt: Prompt, request: Request, tokenizer: Tokenizer, tools: Sequence[Json], limit: int | None
) -> list[int]:
    special = _adds_special(prompt, request)
    before, after = tokenizer.around if special else ([], [])
    if not isinstance(prompt, str):
        tokens = encode(prompt, tokenizer, tools)
    elif limit is None:
        return tokenizer.encode(prompt, special)
    else:
        tokens = tokenizer.encode(prompt, False)
    if limit is None:
        return before + tokens + after
    if (left := limit - len(before) - len(after)) > 0:  # as in vLLM, those two are kept
        tokens = tokens[-left:]
    return (before + tokens + after)[-limit:]


def _adds_special(prompt: Prompt, request: Request) -> bool:
    if request.add_special_tokens is None or isinstance(prompt, list):
        return isinstance(prompt, str)
    return request.add_special_tokens


def _with_suffix(request: Request, tokenizer: Tokenizer, context: int) -> list[list[int]]:
    prefixes = [each for each in request.prompts if not isinstance(each, Conversation)]
    if (infill := tokenizer.infill) is None or not prefixes:
        raise BadParameter("suffix", "needs a model with tokens for filling in the middle")
    suffix = request.suffix
    tokens = tokenizer.encode_plain(suffix, infill.ends)
    # SentencePiece puts a space before a text, but none after a line break.
    if b"".join(map(tokenizer.token_bytes, tokens)) == f" {suffix}".encode():
        line, both = (tokenizer.encode_plain(text, infill.ends) for text in ("\n", f"\n{suffix}"))
        tokens = both[len(line) :] if both[: len(line)] == line else tokens
    if len(tokens) > context:
        raise PromptTooLong(suffix, f"over {context}", context)
    prompts = []
    for prefix in prefixes:
        before = tokenizer.around[0] if _adds_special(prefix, request) else []
        own = tokenizer.encode_plain(prefix, infill.ends) if isinstance(prefix, str) else prefix
        prompts.append(before + infill.prompt(own, tokens))
    return prompts


def _texts(prompt: Prompt, tools: Sequence[Json]) -> Iterator[str]:
    """All the client's text that would be tokenized, without what a template adds."""
    if isinstance(prompt, str):
        yield prompt
    elif isinstance(prompt, Conversation):
        for each in (message for message in prompt.messages if isinstance(message, Message)):
            yield from filter(None, (each.content, each.name, each.reasoning_content))
            yield from filter(None, (each.tool_call_id, *chain(*each.tool_calls)))
        yield from (json.dumps(tool, ensure_ascii=False) for tool in tools)


def in_slices(text: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """A text's tokens, slice by slice, since tokenising 8 MB at once takes a gigabyte of memory."""
    for at in range(0, len(text), _SLICE_CHARS):
        yield tokenizer.encode(text[at : at + _SLICE_CHARS], False)


def _far_too_long(text: str, tokenizer: Tokenizer, context: int) -> bool:
    return any(total > 2 * context for total in accumulate(map(len, in_slices(text, tokenizer))))
