"""Reads a model that is a Hugging Face folder of safetensors. No other module knows its files."""

import hashlib
import json
from collections.abc import Callable, Set
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers
from safetensors import SafetensorError, safe_open

from sdcp.errors import ModelError, one_line
from sdcp.models.backend import Speller, encode
from sdcp.models.base import FLOATS, Stored, TokenizerParts

CONFIG = "config.json"

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_NO_WEIGHTS = f"has no {_WEIGHTS} or {_WEIGHT_INDEX}; only safetensors is read"
_TOKENIZER = "tokenizer.json"
_GPT2_TOKENIZER = ("vocab.json", "merges.txt")
_GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_OPTIONAL = (_GENERATION_CONFIG, _TOKENIZER_CONFIG, _SPECIAL_TOKENS, *_TEMPLATES.values())
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class FolderReader:
    """The `Reader` of a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    def is_among(offered: Set[str]) -> bool:
        """Whether these files of a repository have a model in this format."""
        return CONFIG in offered and not offered.isdisjoint((_WEIGHTS, _WEIGHT_INDEX))

    @classmethod
    def download(cls, offered: Set[str], fetch: Callable[[str], Path], weights: bool) -> Path:
        """Fetches the files that are needed of those `offered`, and returns their folder."""
        vocabulary: tuple[str, ...] = (_TOKENIZER,) if _TOKENIZER in offered else _GPT2_TOKENIZER
        if CONFIG not in offered:
            raise ModelError(f"it has no {CONFIG}")
        if not offered >= set(vocabulary):
            if not head_method(read_json(fetch(CONFIG))):
                raise ModelError(f"it has no {_TOKENIZER}")
            vocabulary = ()
        if weights and offered.isdisjoint((_WEIGHTS, _WEIGHT_INDEX)):
            raise ModelError(f"it {_NO_WEIGHTS}")
        # Optional files come first, so that an interrupted download never looks complete.
        for file in (*[file for file in _OPTIONAL if file in offered], *vocabulary):
            fetch(file)
        folder = fetch(CONFIG).parent
        if weights:
            for file in [_WEIGHTS] if _WEIGHTS in offered else _shard_names(fetch(_WEIGHT_INDEX)):
                fetch(file)
        cls(folder).check(weights)
        return folder

    def check(self, weights: bool) -> None:
        if not self.config and (file := min(self.folder.glob("*.gguf"), default=None)):
            raise ModelError(f"{self.folder} has no {CONFIG}; name a GGUF file itself, as {file}")
        if not self.config:
            raise ModelError(f"{self.folder} is not a model folder: {CONFIG} is missing or empty")
        if weights and not self.weight_files:
            raise ModelError(f"{self.folder} {_NO_WEIGHTS}")

    def check_builtin(self, weights: bool) -> None:
        """A folder's format is no obstacle. What its configuration says is the engine's concern."""

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / CONFIG)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.config

    @cached_property
    def config_sha256(self) -> str:
        return hashlib.sha256(_read(self.folder / CONFIG) or b"").hexdigest()

    @cached_property
    def weight_files(self) -> list[Path]:
        paths = [self.folder / _WEIGHTS]
        if not paths[0].is_file():
            index = self.folder / _WEIGHT_INDEX
            paths = [self.folder / name for name in _shard_names(index)] if index.is_file() else []
        for path in paths:
            if not path.is_file():
                raise ModelError(f"{self.folder} is incomplete: {path.name} is missing")
            try:
                with safe_open(path, framework="numpy"):
                    pass
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{path} is damaged or cut short: {one_line(error)}") from None
        return paths

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        return {name: each for file in self.weight_files for name, each in _index(file).items()}

    @property
    def has_tokenizer(self) -> bool:
        layouts = ((_TOKENIZER,), _GPT2_TOKENIZER)
        return any(all((self.folder / name).is_file() for name in names) for names in layouts)

    def tokenizer_parts(self) -> TokenizerParts:
        settings = read_json(self.folder / _TOKENIZER_CONFIG)
        if "added_tokens_decoder" not in settings:  # the older layout
            settings |= read_json(self.folder / _SPECIAL_TOKENS)
        backend = self._backend(settings)
        speller = Speller(backend)

        named: dict[str, str] = {}
        for name, value in settings.items():
            content = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(content, str):
                named[name] = content
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens(sorted(set(named.values()) - known))
        added = backend.get_added_tokens_decoder()

        pieces = {token: piece for piece, token in backend.get_vocab(False).items()}
        pieces |= {token: entry.content for token, entry in added.items()}
        for name in ("bos_token", "eos_token"):
            if name not in settings and (ids := _ids(self.config.get(f"{name}_id"))):
                named[name] = pieces.get(ids[0], "")
        eos = backend.token_to_id(named.get("eos_token", ""))
        return TokenizerParts(
            pieces=pieces,
            special={token for token, entry in added.items() if entry.special},
            added=set(added),
            stop_tokens=self._stop_tokens(eos, max(pieces) + 1),
            templates=self._templates(settings),
            named=named,
            encode=partial(encode, backend),
            spell=lambda token, first: speller.spell(pieces[token], first),
        )

    def _stop_tokens(self, eos: int | None, size: int) -> set[int]:
        """The tokenizer's `eos`, and every end-of-sequence id that the configurations name."""
        generation_config = read_json(self.folder / _GENERATION_CONFIG)
        sources = (generation_config, self.config, self.config.get("text_config"))
        stops = [
            token for source in sources if source for token in _ids(source.get("eos_token_id"))
        ]
        # A small model made from a large one's configuration can name an id that it lacks.
        width = max([size, *_ids(self.config.get("vocab_size"))])
        return {token for token in (*stops, *_ids(eos)) if token < width}

    def _backend(self, settings: dict[str, Any]) -> Any:
        missing = f"{self.folder} has no {_TOKENIZER}"
        family = str(settings.get("tokenizer_class") or self.config.get("model_type"))
        if not self.has_tokenizer:
            raise ModelError(missing)
        if (self.folder / _TOKENIZER).is_file():
            backend = tokenizers.Tokenizer.from_file(str(self.folder / _TOKENIZER))
        elif family.lower().startswith("gpt2"):
            backend = _gpt2_backend(self.folder, bool(settings.get("add_prefix_space")))
        else:
            raise ModelError(f"{missing}, and vocab.json is read only for GPT-2")
        backend.no_truncation()
        backend.no_padding()
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        listed = settings.get("added_tokens_decoder") or {}
        for entry in (listed[key] for key in sorted(listed, key=int)):
            if entry["content"] not in known:
                flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
                backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
        return backend

    def _templates(self, settings: dict[str, Any]) -> dict[str, str]:
        """The chat templates by name. Their own files take precedence over `settings`."""
        files = {name: _read(self.folder / file) for name, file in _TEMPLATES.items()}
        if files["default"]:
            return {name: source.decode() for name, source in files.items() if source}
        inline = settings.get("chat_template")
        if isinstance(inline, list):
            return {entry["name"]: entry["template"] for entry in inline}
        return {"default": inline} if inline else {}


def head_method(config: dict[str, Any]) -> str | None:
    """`eagle3` or `dflash` for the configuration of a prediction head, which has no tokenizer."""
    said = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if "dflash" in said or "dflash_config" in config:
        return "dflash"
    return "eagle3" if "eagle3" in said or "draft_vocab_size" in config else None


def _read(path: Path) -> bytes | None:
    """A file's bytes, or None if there is no such file."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object, or an empty one if there is no such file."""
    data = _read(path)
    try:
        content = {} if data is None else json.loads(data)
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def _shard_names(index: Path) -> list[str]:
    table = read_json(index).get("weight_map")
    if not isinstance(table, dict) or not table:
        raise ModelError(f"{index} lists no weights")
    for name in table.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} names {name!r}, which is not a file beside it")
    return sorted(set(table.values()))


def _index(file: Path) -> dict[str, Stored]:
    """Reads the header of a file that the safetensors package has checked.

    That package tells no offsets, and reads bfloat16 only through torch.
    """
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        dtype = FLOATS.get(entry["dtype"], entry["dtype"])
        tensors[name] = Stored(file, start + entry["data_offsets"][0], dtype, tuple(entry["shape"]))
    return tensors


def _gpt2_backend(folder: Path, prefix_space: bool) -> Any:
    files = (str(folder / name) for name in _GPT2_TOKENIZER)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*files))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if backend.token_to_id("<|endoftext|>") is not None:
        backend.add_special_tokens(["<|endoftext|>"])
    return backend


def _ids(value: object) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if type(each) is int and each >= 0]
