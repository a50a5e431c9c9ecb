"""One target under libFuzzer. Arguments: name, native module, scratch folder, corpus, options."""

import importlib
import importlib.machinery
import importlib.util
import logging
import sys
from pathlib import Path

import atheris


def main(name, library, folder, corpus, *options):
    logging.disable(logging.ERROR)
    loader = importlib.machinery.ExtensionFileLoader("sdcp._native", library)
    native = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))
    loader.exec_module(native)
    sys.modules[loader.name] = native
    if name == "requests":
        # Counting in the roles behind the API would only add noise and cost.
        importlib.import_module("tests.support.rig")
    with atheris.instrument_imports(include=["sdcp", "tests"]):
        module = importlib.import_module(f"tests.fuzz.targets.{name}")
    for number, seed in enumerate(module.seeds()):
        Path(corpus, f"seed-{number}").write_bytes(seed)
    with module.target(Path(folder)) as check:

        def run(data):
            if data:
                check(data)

        atheris.Setup([sys.argv[0], corpus, *options], run)
        atheris.Fuzz()


main(*sys.argv[1:])
