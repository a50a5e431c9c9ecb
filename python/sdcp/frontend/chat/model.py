"""A template's format in terms of one model's tokens."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Literal, TypeVar

from sdcp.errors import SdcpError
from sdcp.frontend.chat.derive import derive
from sdcp.frontend.chat.prefill import Begun, last_message, open_ended
from sdcp.frontend.chat.syntax import FIRST_MARK, Syntax, atoms, is_tag, rewritten, texts_of
from sdcp.frontend.chat.template import Template, check_variables, simplified
from sdcp.frontend.chat.turns import for_template, needs_tools
from sdcp.frontend.params import BadParameter
from sdcp.frontend.request import Conversation, Json
from sdcp.models import Tokenizer

T = TypeVar("T")

_TAG = re.compile(r"[^\w\s].*\w")  # unlike an added word, or a run of white space
_END_TOKENS = 64  # of a prompt, which is more than any marker takes


class ModelFormat:
    """How a model chats. `syntax` has a mark for each special token, and `marks` has them by id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = {tokenizer.pieces[token]: token for token in tokenizer.added}
        tags = {n for n, token in added.items() if _TAG.match(n) or not tokenizer.is_text(token)}
        self.plain = derive(Template(tokenizer.template_source, tokenizer.render_chat, tags))
        self.turn_ends = tuple(added[end] for end in self.plain.turn_ends if end in added)
        self.refusal = self.plain.refusal
        fixed = "\0".join(texts_of(self.plain.syntax))
        written = {name: token for name, token in added.items() if name.strip() and name in fixed}
        stops = [name for name, token in written.items() if token in tokenizer.stop_tokens]
        special = [name for name, token in written.items() if not tokenizer.is_text(token)]
        by_name = {name: chr(FIRST_MARK + n) for n, name in enumerate(sorted(special))}
        self.has_text_tokens = len(special) < len(written)  # added ones that are not special
        self.marks = {added[name]: mark for name, mark in by_name.items()}
        self.tokens = {mark: token for token, mark in self.marks.items()}
        self.syntax = rewritten(self._before(stops), lambda text: _replaced(text, by_name))

    def _before(self, stops: Sequence[str]) -> Syntax:
        """The syntax without what would follow a stop token."""
        syntax, calls = self.plain.syntax, self.plain.syntax.calls
        for stop in stops:
            if stop in syntax.answer.close:
                syntax = replace(syntax, answer=replace(syntax.answer, close=""))
            if calls is None:
                continue
            if stop in calls.head + calls.middle:
                self.refusal = (
                    f"its calls hold {stop}, which the model's files name as a stop token"
                )
            between = None if stop in (calls.between or "") else calls.between
            calls = replace(calls, between=between, tail=calls.tail.partition(stop)[0])
        return replace(syntax, calls=calls)

    def encode(self, conversation: Conversation, tools: Sequence[Json] = ()) -> list[int]:
        """Tokenizes a conversation, which may have tools, calls and their results."""
        return self._apply(self._tokenizer.encode_chat, conversation, tools)

    def render(self, conversation: Conversation, tools: Sequence[Json] = ()) -> str:
        """The text that `encode` tokenizes."""
        return self._apply(self._tokenizer.render_chat, conversation, tools)

    def _apply(
        self, template: Callable[..., T], conversation: Conversation, tools: Sequence[Json]
    ) -> T:
        form, messages = self.plain, conversation.messages
        check_variables(conversation.variables)
        own: dict[str, str] = {}
        if tools or needs_tools(messages):
            if self.refusal is not None:
                complaint = f"cannot be used with this model's chat template: {self.refusal}"
                raise BadParameter("tools", complaint)
            # Calls that are written into a message keep their tokens, though its text has none.
            tags = {a for text in texts_of(form.syntax.calls) for a in atoms(text) if is_tag(a)}
            own = {tag: f"{secrets.randbits(80):025}" for tag in tags}
            form = form._replace(syntax=rewritten(form.syntax, lambda text: _replaced(text, own)))
        cut = None
        if conversation.ending == "continued":
            messages, cut = open_ended(messages)
        turns, listed = for_template(form, messages, tools)
        variables = {**form.conventions.variables(listed), **conversation.variables}
        if conversation.ending != "new_turn":
            variables["add_generation_prompt"] = False
        stand_ins = {stand_in: tag for tag, stand_in in own.items()}
        try:
            return template(turns, listed, variables, stand_ins, cut)
        except SdcpError:  # many templates take only the plainest schemas, and some need a list
            listed = simplified([*(listed or ())])
            return template(turns, listed, variables, stand_ins, cut)

    def begun(self, conversation: Conversation, prompt: Sequence[int]) -> Begun:
        """The part of a turn that a conversation's prompt ends in, if that part has text."""
        if conversation.ending != "continued":
            return None
        last, markers = last_message(conversation.messages), self.plain.syntax.thinking
        if last.role != "assistant":
            return "answer"
        if not (text := last.content.strip()):
            return None
        own = prompt[-len(text.encode()) - _END_TOKENS :]
        special = {self.tokens[c] for c in self.syntax.thinking.open if c in self.tokens}
        if not special <= set(own):  # the name of a special token is only text
            return "answer"
        _, closed, rest = text.rpartition(markers.close)
        if rest.lstrip().startswith(markers.open):
            return None if rest.lstrip() == markers.open else "thinking"
        before = self._spelt(own).removesuffix(text).rstrip()
        return "thinking" if not closed and before.endswith(markers.open) else "answer"

    def thinking_at(
        self, prompt: Sequence[int], begun: Begun = None
    ) -> Literal["open", "closed", "unbegun"]:
        """How a prompt leaves the model's thinking."""
        if begun is not None:
            return "open" if begun == "thinking" else "closed"
        end, syntax = self._spelt(prompt[-_END_TOKENS:]), self.plain.syntax
        if end.endswith(syntax.thinking.open):
            return "open"
        closer = syntax.channels.message if syntax.channels else syntax.thinking.close
        return "closed" if end.endswith(closer) else "unbegun"

    def end_of_thinking(self, then_answer: bool) -> list[int]:
        """The tokens that end thinking. In Harmony they can begin the answer too."""
        syntax = self.plain.syntax
        text = syntax.thinking.close
        if (channels := syntax.channels) is not None:
            text += f"{channels.start}assistant{channels.channel}"
            text += f"final{channels.message}" if then_answer else ""
        return self._inside_text(text)

    def start_of_thinking(self) -> list[int]:
        """The first tokens of thinking, as far as they are its own. Empty if they are words."""
        syntax = self.plain.syntax
        tokens = self._inside_text(syntax.thinking.open)
        # A token such as <|open|> may begin other parts too.
        is_own = tokens[0] in self._tokenizer.added and (
            syntax.channels or len(atoms(syntax.thinking.open)) < 3
        )
        return tokens[: 2 if syntax.channels else 1] if is_own else []

    def _spelt(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="replace").rstrip()

    def _inside_text(self, text: str) -> list[int]:
        # After a line break, so that no tokenizer takes it for the start of a text.
        tokens = self._tokenizer.encode(f"\n{text}", special=False)
        while len(tokens) > 1 and not self._tokenizer.token_bytes(tokens[0]).strip():
            del tokens[0]
        return tokens


format_of = lru_cache(maxsize=64)(ModelFormat)


def _replaced(text: str, table: Mapping[str, str]) -> str:
    names = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    return re.sub(names, lambda found: table[found[0]], text) if table else text
