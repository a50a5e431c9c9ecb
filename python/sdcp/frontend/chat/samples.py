"""Renders sample turns through a chat template, and cuts out what the model would have written."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from sdcp.errors import SdcpError
from sdcp.frontend.chat.syntax import ID, atoms, is_tag
from sdcp.frontend.chat.template import Conventions, Template, template_tool
from sdcp.frontend.request import Json, Tool

Call = tuple[str, Json]  # a name and arguments

NAMES = ("sample_one", "sample_two")
KEYS = ("sample_y", "sample_x")  # not in alphabetical order, to see whether they get sorted
TEXT, THOUGHT = "SampleText", "SampleThought"
QUESTION = {"role": "user", "content": "SampleQuestion"}
_IDS = ("sampleCallIdentifierA", "sampleCallIdentifierB", "sampleCallIdentifierC")
_PROPERTIES = {key: {"type": "string", "description": "A value."} for key in KEYS}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": [*KEYS]}
TOOLS = [template_tool(Tool(name, "A sample.", _SCHEMA)) for name in NAMES]


def shared_start(one: str, other: str) -> str:
    """The longest common prefix that splits no tag and no word."""
    return "".join(_shared(atoms(one), atoms(other)))


def shared_end(one: str, other: str) -> str:
    """The longest common suffix that splits no tag and no word."""
    return "".join(_shared(atoms(one)[::-1], atoms(other)[::-1])[::-1])


def _shared(one: list[str], other: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [atom for atom, _ in pairs]


class Samples:
    """A template's renderings under some conventions. Its methods raise SdcpError as it does."""

    def __init__(
        self, template: Template, conventions: Conventions, tools: Sequence[Json] | None = TOOLS
    ) -> None:
        self.template, self.conventions, self.tools = template, conventions, tools

    def render(self, turns: Sequence[Json], prompt: bool = True) -> str:
        variables = self.conventions.variables(self.tools) | {"add_generation_prompt": prompt}
        if self.conventions.needs_system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": "SampleSystem"}, *turns]
        return self.template.render(turns, self.tools, variables)

    def shows(self, text: str, turns: Sequence[Json]) -> bool:
        """Whether the template takes these turns, and the prompt has this text."""
        try:
            return text in self.render(turns)
        except SdcpError:
            return False

    def calling(self, calls: Sequence[Call], content: str = "") -> Json:
        listed = [self.conventions.call(n, _IDS[n], *call) for n, call in enumerate(calls)]
        return self.conventions.calling({"role": "assistant", "content": content}, listed)

    def after_question(self, turn: Json) -> str:
        return self.render([QUESTION, turn], prompt=False).partition(QUESTION["content"])[2]

    @cached_property
    def around_answer(self) -> tuple[str, str]:
        """The text from the question to a plain answer, and after that answer."""
        before, found, after = self.after_question(
            {"role": "assistant", "content": TEXT}
        ).partition(TEXT)
        if not found:
            raise SdcpError("it does not write an assistant's answer")
        return before, after

    def said(self, turn: Json) -> tuple[str, str]:
        """The model's own text in a turn, with `ID` for the ids of calls, and the text after it."""
        before, after = self.around_answer
        text = self.after_question(turn)
        text = text.removeprefix(shared_start(text, before))
        if self.conventions.ids != "named":
            for call in turn.get("tool_calls", ()):
                text = text.replace(call["id"], ID)
        ending = _ending(text, after)
        return text.removesuffix(ending), ending


def _ending(text: str, after_answer: str) -> str:
    """The end of a turn of calls from where the model stops: at the tag that ends answers too."""
    tags = {atom for atom in atoms(after_answer) if is_tag(atom)}
    last_name = max(text.rfind(name) for name in NAMES)
    rest = atoms(text[max(last_name, 0) :])
    for at, atom in enumerate(rest):
        if atom in tags:
            return "".join(rest[at:])
    if tags and (own := [at for at, atom in enumerate(rest) if is_tag(atom)]):
        return "".join(rest[own[-1] :])  # such turns have an end of their own, like <|eom_id|>
    return shared_end(text, after_answer)
