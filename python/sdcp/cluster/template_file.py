"""Reads an operator's chat template, and loads a tokenizer with it."""

import re
from pathlib import Path

from jinja2 import TemplateSyntaxError

from sdcp.errors import SdcpError
from sdcp.models import Tokenizer

_SAMPLE = "SampleQuestion"
_MAX_BYTES = 1 << 20


def tokenizer_with(model: Path, template: Path | None, special_tokens_in_text: bool) -> Tokenizer:
    """The model's tokenizer, with the template in that file in place of its own."""
    if template is None:
        return Tokenizer.load(model, None, special_tokens_in_text)
    tokenizer = Tokenizer.load(model, read_template(template), special_tokens_in_text)
    try:
        prompt = tokenizer.render_chat([{"role": "user", "content": _SAMPLE}])
    except SdcpError as error:  # a sound template may refuse this one conversation
        if isinstance(cause := error.__context__, TemplateSyntaxError):
            raise SdcpError(
                f"the chat template {template}, line {cause.lineno}, is not valid: {cause.message}"
            ) from None
        if isinstance(cause, RecursionError | SyntaxError):
            raise SdcpError(f"the chat template {template} nests too deeply") from None
        return tokenizer
    if _SAMPLE.lower() not in prompt.lower():
        raise SdcpError(
            f"the chat template {template} does not write a user's message; is it Jinja?"
        )
    return tokenizer


def read_template(path: Path) -> str:
    """The source in a template's file."""
    what = f"the chat template {path}"
    try:
        if path.exists() and not path.is_file():  # opening a pipe would block
            raise SdcpError(f"{what} is not a regular file")
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SdcpError(f"cannot read {what}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise SdcpError(f"{what} is over {_MAX_BYTES} bytes")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SdcpError(f"{what} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise SdcpError(f"{what} holds NUL bytes, as UTF-16 does; save the file as UTF-8")
    if re.match(r'\s*\{\s*"', text):
        raise SdcpError(f"{what} is JSON; save its chat_template as a file of plain Jinja")
    if not text.strip():
        raise SdcpError(f"{what} is empty")
    return text.replace("\r\n", "\n")
