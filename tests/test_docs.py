"""The docs against the code: links, paths, names, the state diagram and the examples.

A page names code as `Name` or `Class.member` in `path/file.py`, and then both must exist.
"""

import ast
import re

import numpy as np

from sdcp.drafter import selector
from sdcp.sampling import chain
from sdcp.verifier.session import Phase, Session
from tests.drafter.test_selector import Rig
from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGE = ROOT / "python/sdcp"
SOURCE_FOLDERS = {".ci", "bench", "deploy", "examples", "proto", "python", "rust", "tests"}
SOURCE_FOLDERS |= {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
# These look like source paths, but are a pattern or lie in the state folder.
NOT_SOURCE = {"session.py", "driver.py", "cache/objects", "pki/", "certs/", "sockets/", "kv/"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_resolves():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)(.+?)\)", prose(page))
    ]
    assert {page for page, _ in links} >= {ROOT / "README.md", ROOT / "docs/api.md"}
    assert [f"{page.name}: {link}" for page, link in links if not resolves(page, link)] == []


def locate(path):
    return next((base / path for base in (PACKAGE, ROOT) if (base / path).exists()), None)


def is_source_path(text):
    if text in NOT_SOURCE or not re.fullmatch(r"[\w.][\w./-]*", text):
        return False
    folder, slash, _ = text.partition("/")
    return text.endswith((".py", ".rs", "/")) or bool(slash and folder in SOURCE_FOLDERS)


def defined(scope, prefix=""):
    """The functions, classes and variables of a module, with `Class.member` for those inside."""
    for node in scope.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield prefix + node.name
        if isinstance(node, ast.ClassDef):
            yield from defined(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (prefix + ast.unparse(target) for target in targets)


def found_in_prose(pattern):
    return {match for page in PAGES for match in re.findall(pattern, prose(page))}


def test_every_source_path_exists():
    paths = set(filter(is_source_path, found_in_prose(r"`([^`]+)`")))
    assert paths >= {"verifier/session.py", "runner/", "rust/core", "tests/sim"}
    assert sorted(path for path in paths if locate(path) is None) == []


def test_every_name_is_defined_in_the_file_given_for_it():
    def exists(name, path):
        return (file := locate(path)) is not None and name in defined(ast.parse(file.read_text()))

    named = found_in_prose(r"`([\w.]+)`\s+in\s+`([\w/]+\.py)`")
    assert ("Session.on_proposal", "verifier/session.py") in named
    assert sorted(pair for pair in named if not exists(*pair)) == []


def test_every_module_that_a_command_runs_exists():
    text = "".join(page.read_text() for page in PAGES)
    paths = {name.replace(".", "/") for name in re.findall(r"python -m ([\w.]+)", text)}
    assert "tests/sim" in paths
    assert sorted(p for p in paths if not (locate(f"{p}.py") or locate(f"{p}/__main__.py"))) == []


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def test_the_diagram_has_the_verifiers_phases_and_events():
    (diagram,) = blocks("docs/architecture.md", "mermaid")
    assert set(re.findall(r"\b[A-Z]{2,}\b", diagram)) == set(Phase.__members__)
    assert set(re.findall(r"\bon_\w+", diagram)) <= set(vars(Session))


def example(name):
    """Runs the block of contributing.md that defines this class, and returns the class."""
    (code,) = (each for each in blocks("docs/contributing.md", "python") if f"class {name}" in each)
    module = {}
    exec(code, module)
    return module[name]


def test_the_example_proposer_drafts_once_it_is_listed(monkeypatch):
    prompt = [*range(10, 15)]
    assert Rig().open(prompt).draft() == [14]
    monkeypatch.setattr(selector, "PROPOSERS", [*selector.PROPOSERS, example("EchoProposer")])
    rig = Rig().open(prompt)
    assert rig.draft() == prompt
    assert rig.draft([10]) == prompt[1:]
    assert rig.draft([3]) == [3]  # the output has left the prompt, so it stands back


def test_the_example_processor_runs_and_is_advertised_once_it_is_listed(monkeypatch):
    def logits(options):
        rows = np.array([[4, -4, 4, 4]] * 2, np.float32)
        chain.ProcessorChain(options, prompt=[0, 1, 9]).apply_to_round(
            rows, output=[1], proposed=[2]
        )
        return rows

    monkeypatch.setattr(chain, "PROCESSORS", [])
    assert "prompt_bonus_milli" not in chain.option_features()
    monkeypatch.setattr(chain, "PROCESSORS", [example("PromptBonus")])
    assert "prompt_bonus_milli" in chain.option_features()
    assert logits({"prompt_bonus_milli": 2000}).tolist() == [[8, -2, 4, 4]] * 2
    assert logits({}).tolist() == [[4, -4, 4, 4]] * 2
