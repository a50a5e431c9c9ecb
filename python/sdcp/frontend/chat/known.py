"""What rendering samples cannot tell, because templates leave it out of earlier turns."""

from dataclasses import replace

from sdcp.frontend.chat.syntax import Calls, Channels, Parameters, Span

THINK = Span("<think>", "</think>")
# A model has the first of these whose closing text is in its template, or else in its vocabulary.
THINKING = (
    Span("<|channel>thought", "<channel|>"),  # Gemma 4
    Span("[THINK]", "[/THINK]"),  # Mistral
    Span("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Span("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Span("<seed:think>", "</seed:think>"),
    Span("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    Span("Here is my thought process:", "Here is my response:"),  # Granite 3.2
    Span("◁think▷", "◁/think▷"),  # Kimi-VL
    THINK,
    Span("<thought>", "</thought>"),  # EXAONE
)
# Around an answer that follows thinking, if the template has the closing text.
ANSWERS = (
    Span("<response>", "</response>"),  # Granite 3.3
    Span("", "[END FINAL RESPONSE]"),  # Apriel
)

HARMONY = Channels()
HARMONY_THINKING = Span(f"{HARMONY.channel}analysis{HARMONY.message}", HARMONY.end)

_OBJECT, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = Calls(
    f"<tool_call>\n{_OBJECT}",
    _ARGUMENTS,
    f"}}\n</tool_call>\n<tool_call>\n{_OBJECT}",
    "}\n</tool_call>",
)
# SmolLM2's. It is taught to any model whose template has nothing to do with tools.
DEFAULT = Calls(f"<tool_call>[{_OBJECT}", _ARGUMENTS, f"}}, {_OBJECT}", "}]</tool_call>")
_GRANITE = replace(DEFAULT, head=f"<|tool_call|>[{_OBJECT}", tail="}]", other_opener="<tool_call>")
_PYTHON = Parameters("(", "", Span('="', '"'), Span("="), ", ", ")")
_LFM2 = Calls("<|tool_call_start|>[", "", ", ", "]<|tool_call_end|>", _PYTHON)

# For a template that writes no calls: by text in the prompt that it makes when given tools.
CALLS = {
    "<|start_of_role|>available_tools<": _GRANITE,
    "<|start_of_role|>tools<": _GRANITE,
    "List of tools: <|tool_list_start|>": _LFM2,
    "List of tools: [": _LFM2,
    "Reasoning Mode: /": HERMES,  # SmolLM3
    "<tool_call>[": DEFAULT,
    f"<tool_call>\n{_OBJECT[:-1]}": HERMES,
}
