"""Reads the tokenizer, the chat templates and the stop tokens of a Hugging Face folder."""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Mapping, Set
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from sdcp.errors import ModelError, SdcpError
from sdcp.models.backend import RunEncoder, Speller, encode, pieces_of
from sdcp.models.base import TokenizerParts
from sdcp.models.chat import render
from sdcp.models.conversion import Conversion, convert
from sdcp.models.files import read_bytes, read_json

TOKENIZER = "tokenizer.json"

_OTHER_VOCABULARIES = (
    ("vocab.json", "merges.txt"),
    ("tokenizer.model",),
    ("tekken.json",),
    ("tiktoken.model",),
    ("spiece.model",),
    ("sentencepiece.bpe.model",),
    ("vocab.txt",),
)
_VERSIONED = re.compile(r"tokenizer\.[\d.]+\.json")  # which `fast_tokenizer_files` chooses from
_SETTINGS = "tokenizer_config.json"
_TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
_GENERATION_CONFIG = "generation_config.json"
_PROCESSOR_TEMPLATE = "chat_template.json"
_TEMPLATES = (  # a later file of one name takes precedence
    ("default", "chat_template.jinja"),
    ("default", "additional_chat_templates/default.jinja"),
    ("tool_use", "additional_chat_templates/tool_use.jinja"),
)
OPTIONAL_FILES = (
    *(_GENERATION_CONFIG, _SETTINGS, *_TOKEN_LISTS, _PROCESSOR_TEMPLATE),
    *(file for _, file in _TEMPLATES),
)
# The keys of config.json by which transformers chooses a tokenizer's class, or corrects it.
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
_SAMPLE = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]
_MAX_FILE_BYTES = 256 << 20


def vocabulary_among(names: Set[str]) -> list[str]:
    """The files, of those that a folder has, that its vocabulary is read from."""
    if TOKENIZER in names:
        return [*sorted(filter(_VERSIONED.fullmatch, names)), TOKENIZER]
    return [name for layout in _OTHER_VOCABULARIES if names >= set(layout) for name in layout]


def vocabulary_in(folder: Path) -> list[str]:
    return vocabulary_among({path.name for path in folder.glob("*") if path.is_file()})


def tokenizer_parts(folder: Path, config: Mapping[str, Any]) -> TokenizerParts:
    """Reads the tokenizer of a folder with this config.json. A bad one may raise any exception."""
    settings = read_json(folder / _SETTINGS)
    templates = _templates(folder, settings.pop("chat_template", None))
    conversion = convert(_files(folder, settings, config), folder)
    backend = tokenizers.Tokenizer.from_str(conversion.backend)
    pieces = pieces_of(backend)
    literal = {**pieces, **conversion.literal_pieces}
    inner = config.get("text_config")
    configs = {"config.json": config, "text_config": inner if isinstance(inner, dict) else {}}
    sizes = [each.get("vocab_size") for each in configs.values()]
    width = max((size for size in sizes if type(size) is int), default=0)
    # A class adds its default tokens, such as <unk>, even where the model has no row for them.
    if unknown := {
        token for token, piece in literal.items() if piece is None and 0 < width <= token
    }:
        backend = _without(conversion, unknown)
        pieces = pieces_of(backend)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = conversion.splits_special

    added = backend.get_added_tokens_decoder()
    sources = {_GENERATION_CONFIG: read_json(folder / _GENERATION_CONFIG), **configs}
    stops = _stop_tokens(sources, backend.token_to_id, max(width, max(pieces) + 1))
    if (eos := backend.token_to_id(conversion.named.get("eos_token", ""))) is not None:
        stops.add(eos)
    digested = {token: piece for token, piece in literal.items() if piece is not None}
    return TokenizerParts(
        pieces=pieces,
        special={token for token, entry in added.items() if entry.special},
        added=set(added),
        stop_tokens=stops,
        templates=templates,
        named=_named(conversion.named, templates, config, pieces),
        encode=partial(encode, backend),
        encode_runs=RunEncoder(backend),
        spell=Speller(backend).spell,
        digested=digested if digested != pieces else None,
    )


def _named(
    named: Mapping[str, str],
    templates: Mapping[str, str],
    config: Mapping[str, Any],
    pieces: Mapping[int, str],
) -> Mapping[str, str]:
    """The tokenizer's named tokens, and those of config.json that a template fails without."""
    ids = {name: config.get(f"{name}_id") for name in ("bos_token", "eos_token")}
    firsts = {
        name: each[0] if isinstance(each, list) and each else each for name, each in ids.items()
    }
    stated = {name: pieces.get(token, "") for name, token in firsts.items() if type(token) is int}
    if stated.keys() <= named.keys() or not templates:
        return named
    try:
        render(templates, named, _SAMPLE, None)
    except SdcpError:
        return stated | dict(named)
    return named


def _files(folder: Path, settings: object, config: Mapping[str, Any]) -> dict[str, bytes]:
    """All that decides the tokenizer and no more, so that a family's models share a conversion."""
    if not (vocabulary := vocabulary_in(folder)):
        raise ModelError(f"{folder} has no {TOKENIZER}, and no vocabulary in another form")
    chosen = {key: config[key] for key in _CONFIG_KEYS if key in config}
    if config.get("model_type") == "mistral" and "layer_types" in config:
        chosen["layer_types"] = None  # with which transformers takes it for a Ministral
    files = {"config.json": json.dumps(chosen).encode(), _SETTINGS: json.dumps(settings).encode()}
    for name in (*_TOKEN_LISTS, *vocabulary):
        if (data := read_bytes(folder / name, _MAX_FILE_BYTES)) is not None:
            files[name] = data.removeprefix(codecs.BOM_UTF8)
    return files


def _without(conversion: Conversion, tokens: Set[int]) -> Any:
    layout = json.loads(conversion.backend)
    layout["added_tokens"] = [each for each in layout["added_tokens"] if each["id"] not in tokens]
    return tokenizers.Tokenizer.from_str(json.dumps(layout))


def _templates(folder: Path, inline: Any) -> dict[str, str]:
    """The chat templates by name: from their own files, else `inline`, else a processor's."""
    files = ((name, read_bytes(folder / file)) for name, file in _TEMPLATES)
    own = {name: source.decode("utf-8-sig") for name, source in files if source}
    if "default" in own:
        return own
    inline = inline or read_json(folder / _PROCESSOR_TEMPLATE).get("chat_template") or {}
    if isinstance(inline, list):
        inline = {entry["name"]: entry["template"] for entry in inline}
    return (inline if isinstance(inline, dict) else {"default": inline}) | own


def _stop_tokens(
    sources: Mapping[str, Mapping[str, Any]], find: Callable[[str], int | None], width: int
) -> set[int]:
    """The `eos_token_id` of the first source that names a token which the model has."""
    for name, source in sources.items():
        value = source.get("eos_token_id")
        values: Iterable[object] = value if isinstance(value, list) else [value]
        tokens = {_token(each, find, name) for each in values if each is not None}
        # A small model made from a large one's configuration can name an id that it lacks.
        if stops := {token for token in tokens if 0 <= token < width}:
            return stops
    return set()


def _token(value: object, find: Callable[[str], int | None], source: str) -> int:
    """Reads an id that is written as 2, 2.0 or "2", or as the token's text."""
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    if isinstance(value, str):
        if number := re.fullmatch(r"\s*(-?[0-9]{1,18})(\.0*)?\s*", value):
            return int(number[1])
        if (token := find(value)) is not None:
            return token
    raise ValueError(f"eos_token_id in {source} has {value!r:.60}, which is not a token or its id")
