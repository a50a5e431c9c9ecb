"""Small chat templates in the manner of each family, what such a model says, and tools to offer."""

import json
import re
from typing import NamedTuple

import tokenizers

from sdcp.api.openai.schema import ChatBody
from sdcp.frontend.chat.model import format_of
from sdcp.frontend.chat.reader import Reading
from sdcp.frontend.chat.toolset import ToolSet
from sdcp.frontend.completion import Delta
from sdcp.frontend.enforce import enforce
from sdcp.frontend.events import CallArguments, CallStart, Reasoning, Text
from sdcp.frontend.output import Asked, OutputParser
from sdcp.frontend.prompts import encode
from sdcp.models import TextStream, Tokenizer
from tests.support.tiny_tokenizer import byte_symbols

EOS, END = 256, "<|eos|>"
OSLO = {"city": "Oslo", "days": 2}
BOTH = [("weather", OSLO), ("now", {})]
_OSLO = json.dumps(OSLO)


class Family(NamedTuple):
    template: str
    calls: str  # BOTH, or the first of them, as such a model writes it
    thought: str = "<think>\n%s\n</think>\n\n"
    single: bool = False
    answer: str = "%s"


def _template(call, before="", between="", after="", tools="{{ tools | tojson }}", rules=""):
    return (
        f"{rules}{{% if tools %}}<|turn|>system\n{tools}{END}{{% endif %}}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{{% if not loop.first %}}{between}{{% endif %}}{call}{{% endfor %}}{after}{{% endif %}}"
        f"{END}{{% endfor %}}{{% if add_generation_prompt %}}<|turn|>assistant\n{{% endif %}}"
    )


def _each(member, between=""):
    return (
        f"{{% for k, v in f.arguments | items %}}{{% if not loop.first %}}{between}{{% endif %}}"
        f"{member}{{% endfor %}}"
    )


def _object(name, key="arguments"):
    return f'{{"name": "{name}", "{key}": {_OSLO if name == "weather" else "{}"}}}'


_NL = '{{ "\\n" }}'
_JSON = "{{ f.arguments | tojson }}"
_OBJECT = '{"name": "{{ f.name }}", "%s": ' + _JSON + "}"
_VALUE = "{{ v if v is string else v | tojson }}"
_PYTHON_VALUE = "{{ v | tojson if v is mapping or (v is iterable and v is not string) else v }}"
_THINKS = "{# <think> </think> #}"
_SHORT_IDS = "{{ raise_exception('an id has 9 characters') if c.id | length != 9 }}"
_GEMMA = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, w in v | dictsort %}{{ k }}:{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for w in v %}{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}{# <channel|> #}"
)
_HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    "{{ raise_exception('two texts') if m.content and m.thinking }}"
    "{% if m.content or m.thinking %}<|channel|>analysis<|message|>{{ m.content or m.thinking }}"
    "<|end|><|start|>assistant{% endif %}{% set f = m.tool_calls[0].function %}"
    f" to=functions.{{{{ f.name }}}}<|channel|>commentary json<|message|>{_JSON}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
_SPLIT = "｜"  # noqa: RUF001 (DeepSeek's bar)
DSML = f"{_SPLIT}DSML{_SPLIT}"
_HERMES = "\n".join(f"<tool_call>\n{_object(name)}\n</tool_call>" for name, _ in BOTH)
_LIST = f"[{_object('weather')}, {_object('now')}]"

FAMILIES = {
    "qwen3": Family(
        _template(
            f"<tool_call>\n{_OBJECT % 'arguments'}\n</tool_call>", between=_NL, rules=_THINKS
        ),
        _HERMES,
    ),
    "llama3": Family(
        _template("{{ raise_exception('one call') if loop.length > 1 }}" + _OBJECT % "parameters"),
        _object("weather", "parameters"),
        single=True,
    ),
    "qwen3-coder": Family(
        _template(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _each(f"<parameter={{{{ k }}}}>\n{_PYTHON_VALUE}\n</parameter>\n")
            + "</function>\n</tool_call>",
            between=_NL,
            rules=_THINKS,
        ),
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n"
        "2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "glm": Family(
        _template(
            "<tool_call>{{ f.name }}"
            + _each(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_VALUE}</arg_value>")
            + "</tool_call>",
            rules=_THINKS,
        ),
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days"
        "</arg_key><arg_value>2</arg_value></tool_call><tool_call>now</tool_call>",
    ),
    "mistral": Family(
        _template(
            f"{_SHORT_IDS}[TOOL_CALLS]{{{{ f.name }}}}[CALL_ID]{{{{ c.id }}}}[ARGS]{_JSON}",
            rules="{# [/THINK] #}",
        ),
        f"[TOOL_CALLS]weather[ARGS]{_OSLO}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        "[THINK]%s[/THINK]",
    ),
    "mistral-nemo": Family(
        _template(
            _SHORT_IDS + (_OBJECT % "arguments")[:-1] + ', "id": "{{ c.id }}"}',
            *("[TOOL_CALLS][", ", ", "]"),
        ),
        "[TOOL_CALLS]" + re.sub(r"\}\}", '}, "id": "a1b2c3d4e"}', _LIST),
    ),
    "deepseek-v3": Family(
        _template(
            "<call_begin>function<call_sep>{{ f.name }}\n```json\n"
            "{{ '' + f.arguments }}\n```<call_end>",
            *("<calls_begin>", _NL, "<calls_end>"),
            tools="",
            rules=_THINKS,
        ),
        f"<calls_begin><call_begin>function<call_sep>weather\n```json\n{_OSLO}\n```<call_end>\n"
        "<call_begin>function<call_sep>now\n```json\n{}\n```<call_end><calls_end>",
    ),
    "deepseek-v4": Family(
        _template(
            f'<{DSML}invoke name="{{{{ f.name }}}}">\n'
            + _each(
                f'<{DSML}parameter name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">'
                f"{_VALUE}</{DSML}parameter>\n"
            )
            + f"</{DSML}invoke>\n",
            before=f"<{DSML}tool_calls>\n",
            after=f"</{DSML}tool_calls>",
            rules=_THINKS,
        ),
        '<@tool_calls>\n<@invoke name="weather">\n<@parameter name="city" string="true">Oslo'
        '</@parameter>\n<@parameter name="days" string="false">2</@parameter>\n</@invoke>\n'
        '<@invoke name="now">\n</@invoke>\n</@tool_calls>'.replace("@", DSML),
    ),
    "kimi": Family(
        _template(
            f"<|calls_begin|>{{{{ c.id }}}}<|argument_begin|>{_JSON}<|calls_end|>",
            before="<|calls_section_begin|>",
            after="<|calls_section_end|>",
            rules=_THINKS,
        ),
        f"<|calls_section_begin|><|calls_begin|>functions.weather:11<|argument_begin|>{_OSLO}<|calls_end|>"
        "<|calls_begin|>functions.now:12<|argument_begin|>{}<|calls_end|><|calls_section_end|>",
    ),
    "gemma4": Family(
        _template(
            "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>", rules=_GEMMA
        ),
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
        "<|channel>thought\n%s\n<channel|>",
    ),
    "granite": Family(
        _template("", tools="<|start_of_role|>available_tools<|end_of_role|>{{ tools | tojson }}")
        + "{# <think></think> <response></response> #}",
        f"<|tool_call|>{_LIST}",
        answer="<response>%s</response>",
    ),
    "lfm2": Family(
        _template("", tools="List of tools: {{ tools | tojson }}"),
        '<|tool_call_start|>[weather(city="Oslo", days=2), now()]<|tool_call_end|>',
    ),
    "pythonic": Family(
        _template(f"{{{{ f.name }}}}({_each('{{ k }}={{ v | tojson }}', ', ')})", "[", ", ", "]"),
        '[weather(city="Oslo", days=2), now()]',
    ),
    "smollm3": Family(
        _template("", tools="Reasoning Mode: /think {{ tools | tojson }}", rules=_THINKS), _HERMES
    ),
    "smollm2": Family(
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
        f"{END}{{% endfor %}}{{% if add_generation_prompt %}}<|turn|>assistant\n{{% endif %}}",
        f"<tool_call>{_LIST}</tool_call>",
    ),
    "gpt-oss": Family(
        _HARMONY,
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_OSLO}",
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        single=True,
        answer="<|channel|>final<|message|>%s",
    ),
}
UNREADABLE = _template("<function={{ f.name }}>")
OPENS_THINKING = FAMILIES["qwen3-coder"].template + (
    "{% if add_generation_prompt %}<think>\n{{ '</think>' if enable_thinking is false }}{% endif %}"
)

_ALL = " ".join(each.calls + each.thought + each.answer for each in FAMILIES.values())
_TAGS = re.findall(rf'</?[|\w"]+>|\[/?[A-Z_]+\]|{DSML}', _ALL)
MARKERS = sorted({*_TAGS, "<|call|>", "<|return|>"} - {"</function>", "</parameter>"})


def save_tokenizer(folder, markers):
    """The `markers` are "special" tokens, "added" ones, or "text". Words straddle punctuation."""
    folder.mkdir(exist_ok=True)
    vocab = {symbol: byte for byte, symbol in enumerate(byte_symbols())}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END, "<|turn|>", *MARKERS * (markers == "special")])
    backend.add_tokens(MARKERS if markers == "added" else [">\n\n", ".</", '"}}'])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return folder


def tiny_family_model(folder, family):
    """A random model with a family's template. Needs torch."""
    from tests.support.tiny_models import tiny_model

    save_tokenizer(tiny_model(folder, vocab=320, context=2048), "special")
    (folder / "chat_template.jinja").write_text(FAMILIES[family].template)
    return folder


def tool(name, strict=False, **properties):
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    function = {"name": name, "parameters": {"type": "object", **schema}, "strict": strict}
    return {"type": "function", "function": function}


WEATHER = tool("weather", city={"enum": ["Oslo", "Lima"]}, days={"enum": [1, 2, 3]})
TOOLS = [WEATHER, {"type": "function", "function": {"name": "now"}}]
QUESTION = [{"role": "user", "content": "Rain?"}]


class Said(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: list = []  # noqa: RUF012


class Chat:
    """A request's way through the front end, with no cluster behind it."""

    def __init__(self, tokenizer: Tokenizer, inline=False, **members):
        body = {"messages": QUESTION, "tools": TOOLS, **members}
        self.request = request = ChatBody.parse(json.dumps(body).encode()).request()
        self.tokenizer, self.form = tokenizer, format_of(tokenizer)
        self.tools = ToolSet(request.tools, request.tool_choice)
        self.prompt = encode(request.prompts[0], tokenizer, self.tools.described)
        types, begun = (
            self.tools.types(self.form.syntax),
            self.form.begun(*request.prompts, self.prompt),
        )
        self.reading = Reading(types, self.tools.parallel, inline, begun)

    @property
    def prompt_text(self):
        return b"".join(map(self.tokenizer.token_bytes, self.prompt)).decode()

    def grammar(self):
        params, begun = self.request.params, self.reading.begun
        return enforce(params, self.tools, self.form, self.prompt, True, begun).grammar

    def parser(self, session="s"):
        asked = Asked(self.prompt, [EOS], self.request.params.stop)
        return OutputParser(self.reading, self.tokenizer, session, asked)

    def deltas(self, said, finish="stop"):
        """One for each token of a text or of a list."""
        tokens = self.tokenizer.encode(said, special=False) if isinstance(said, str) else said
        stream = TextStream(self.tokenizer, self.prompt, self.request.params.stop)
        for token in tokens:
            yield Delta(piece := stream.push(token), [token], [piece], None, None, None)
        if finish is not None:
            last = [EOS] if finish == "stop" else []
            yield Delta(rest := stream.flush(), last, [rest] * len(last), None, None, finish)

    def events(self, said, finish="stop"):
        parser = self.parser()
        return [event for delta in self.deltas(said, finish) for event in parser.parse(delta)]

    def read(self, said, finish="stop", parse=json.loads):
        events = self.events(said, finish)

        def joined(kind, number=None):
            mine = (e for e in events if type(e) is kind and getattr(e, "number", None) == number)
            return "".join(event.text for event in mine)

        starts = [event for event in events if isinstance(event, CallStart)]
        calls = [(each.name, parse(joined(CallArguments, each.number))) for each in starts]
        return Said(joined(Reasoning), joined(Text), calls)
