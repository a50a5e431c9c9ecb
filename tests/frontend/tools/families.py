"""Small chat templates that write tools and calls as each family's do, and tools to offer."""

import json

import tokenizers

from sdcp.models import Tokenizer
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, save_tokenizer

_TURNS = (
    "{%% if tools %%}<|start|>system\n{{ tools | tojson }}<|end|>{%% endif %%}"
    "{%% for message in messages %%}<|start|>{{ message.role }}\n"
    "{{ message.reasoning_content }}{{ message.content }}"
    "{%% for call in message.tool_calls %%}%s{%% endfor %%}<|end|>{%% endfor %%}"
    "<|start|>assistant:"
)
_CALL = '{"name": "{{ call.function.name }}", "%s": {{ call.function.arguments | tojson }}}'
_HERMES = _TURNS % f"<tool_call>\n{_CALL % 'arguments'}\n</tool_call>"
_ONE_CALL = "{{ raise_exception('one call a turn') if loop.length > 1 }}"
_NO_TYPE_LISTS = """{{ raise_exception('a list of types') if '"type": [' in tools | tojson }}"""
TEMPLATES = {
    "qwen": _HERMES,
    "hermes": CHAT_TEMPLATE,
    "llama": _TURNS % (_ONE_CALL + _CALL % "parameters"),
    "smollm2": CHAT_TEMPLATE,
    "other": _TURNS % "<function={{ call.function.name }}>",
}


def tokenizer_of(family, folder):
    """The marks are plain added tokens for Qwen, special ones for Hermes, and otherwise text."""
    folder.mkdir(exist_ok=True)
    save_tokenizer(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if family in ("qwen", "hermes"):
        add = backend.add_tokens if family == "qwen" else backend.add_special_tokens
        add(["<tool_call>", "</tool_call>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATES[family])
    if family == "hermes":  # which has a second template for tools
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(_NO_TYPE_LISTS + _HERMES)
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return Tokenizer.load(folder)


def tool(name, strict=False, **properties):
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    function = {"name": name, "parameters": {"type": "object", **schema}, "strict": strict}
    return {"type": "function", "function": function}


WEATHER = tool("weather", city={"enum": ["Oslo", "Lima"]}, days={"enum": [1, 2, 3]})
TOOLS = [WEATHER, {"type": "function", "function": {"name": "now"}}]
