"""`sdcp templates`: checks how the thinking and the tool calls of chat templates are read."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from sdcp.cli import output
from sdcp.cluster.template_file import read_template
from sdcp.errors import SdcpError
from sdcp.frontend.chat import known
from sdcp.frontend.chat.check import AWKWARD, read_back
from sdcp.frontend.chat.derive import derive
from sdcp.frontend.chat.samples import Samples
from sdcp.frontend.chat.template import Template
from sdcp.models.chat import render

_SUFFIXES = (".jinja", ".jinja2", ".j2")
_NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}  # a bare template has no tokenizer
_MEANINGS = {
    "read": "write calls that are read back equal",
    "known": "write no calls, and are of a known family",
    "taught": "have nothing on tools, so the model is taught a format",
    "refused": "are refused",
    "misread": "are misread",
}


class Finding(NamedTuple):
    """The result for one template."""

    template: str
    calls: Literal["read", "known", "taught", "refused", "misread"]
    thinking: str | None = None  # what opens it
    detail: str = ""  # a sample call, or the cause


def show(paths: list[Path], as_json: bool) -> int:
    """Prints a finding for each template. The exit status is 1 if any is misread."""
    findings = [examine(file) for path in paths for file in _files(path)]
    counts = Counter[str](finding.calls for finding in findings)
    if as_json:
        totals = {result: counts[result] for result in _MEANINGS}
        report = {"templates": [finding._asdict() for finding in findings], **totals}
        output.write(json.dumps(report) + "\n")
    else:
        rows = [[f.template, f.calls, f.thinking or "-", f.detail] for f in findings]
        output.write(output.table([["TEMPLATE", "CALLS", "THINKING", "DETAIL"], *rows]))
        parts = (f"{counts[result]} {meaning}" for result, meaning in _MEANINGS.items())
        output.write(f"\nOf {len(findings)} templates, {'; '.join(parts)}.\n")
    return 1 if counts["misread"] else 0


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise SdcpError(f"{path}: no such folder or file")
    if not path.is_dir():
        return [path]
    if not (files := sorted(each for each in path.iterdir() if each.suffix.lower() in _SUFFIXES)):
        raise SdcpError(f"{path} has no file that ends in {' or '.join(_SUFFIXES)}")
    return files


def examine(file: Path) -> Finding:
    try:
        source = read_template(file)
    except SdcpError as error:
        return Finding(file.name, "refused", None, str(error))
    template = Template(source, partial(render, {"default": source}, _NAMED_TOKENS))
    syntax, conventions, _, refusal = derive(template)
    finding = Finding(file.name, "read", syntax.thinking.open if syntax.thinks else None)
    if refusal is not None:
        return finding._replace(calls="refused", detail=refusal)
    for calls in AWKWARD:
        try:
            read = read_back(Samples(template, conventions), syntax, calls)
        except SdcpError:  # the template does not take these arguments, so nothing is misread
            continue
        if read not in (calls, None):
            return finding._replace(calls="misread", detail=f"{calls} is read as {read}")
    if not conventions.shows_calls:
        finding = finding._replace(calls="taught" if syntax.calls is known.DEFAULT else "known")
    sample = "Harmony" if syntax.calls is None else syntax.calls.write([("f", {"a": "b"})])
    return finding._replace(detail=sample.strip().replace("\n", "\\n"))
