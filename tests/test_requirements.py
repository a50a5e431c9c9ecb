"""Every name in requirements.toml exists. Sources are parsed, not run."""

import ast
import functools
import tomllib
from pathlib import Path

TESTS = Path(__file__).parent
CHECKS = TESTS.parent / "python" / "sdcp" / "conformance"
CHECK_FILES = {"both": "common.py", "verifier": "verifier/*.py", "drafter": "drafter/*.py"}


def functions(paths):
    nodes = [node for path in paths for node in ast.parse(path.read_text()).body]
    return [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]


@functools.cache
def checks_of(role):
    return {
        call.args[0].value
        for function in functions(CHECKS.glob(CHECK_FILES[role]))
        for call in function.decorator_list
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "checks"
    }


@functools.cache
def pytest_functions_of(path):
    return {f.name for f in functions(TESTS.glob(path)) if f.name.startswith("test_")}


def exists(name):
    if "::" in name:
        path, function = name.split("::")
        return function in pytest_functions_of(path)
    role, check = name.split(": ", 1)
    return check in checks_of(role)


def test_each_requirement_names_tests_that_exist_or_says_why_it_has_none():
    sections = tomllib.loads((TESTS / "requirements.toml").read_text())
    entries = [item for roles in sections.values() for r in roles.values() for item in r.items()]
    assert len(entries) == 166
    names = [name for _, proof in entries if isinstance(proof, list) for name in proof]
    assert [name for name in names if not exists(name)] == []
    assert [words for words, p in entries if not (p if isinstance(p, list) else p["why"])] == []


def test_a_name_that_does_not_exist_is_noticed():
    assert not exists("roles/test_wire.py::test_nothing") and not exists("gone.py::test_nothing")
    assert exists("verifier: 9 enforces m_cap") and not exists("drafter: 9 enforces m_cap")
