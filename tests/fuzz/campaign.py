"""Coverage-guided fuzzing with atheris: `make fuzz`.

The Rust code is built again with coverage counters and overflow checks, so that the fuzzer sees
into it too. Corpora, logs and failing inputs stay in target/fuzz.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
WORK = ROOT / "target" / "fuzz"
NAMES = sorted(path.stem for path in (Path(__file__).parent / "targets").glob("*.py"))
_COVERAGE = ("level=4", "inline-8bit-counters", "pc-table", "trace-compares")


def build():
    host = subprocess.check_output(["rustc", "--print", "host-tuple"], text=True).strip()
    flags = [f"-Cllvm-args=-sanitizer-coverage-{flag}" for flag in _COVERAGE]
    settings = {
        "RUSTFLAGS": " ".join(["-Cpasses=sancov-module", *flags, "-Copt-level=1 -Cdebuginfo=0"]),
        "PYO3_BUILD_EXTENSION_MODULE": "1",
        "PYO3_PYTHON": sys.executable,
    }
    # Naming the target keeps the flags away from build scripts.
    command = ["cargo", "build", "--locked", "-p", "sdcp-bindings", "--target", host]
    subprocess.run([*command, "--target-dir", WORK], env=os.environ | settings, check=True)
    return WORK / host / "debug" / "lib_native.so"


def fuzz(name, library, seconds):
    corpus, log = WORK / "corpus" / name, WORK / f"{name}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    options = [f"-max_total_time={seconds}", "-max_len=8192", "-timeout=120"]
    options += [f"-artifact_prefix={WORK / name}-"]
    # Native counters need libFuzzer's symbols before the module loads.
    preload = {"LD_PRELOAD": f"{sysconfig.get_path('platlib')}/ubsan_with_fuzzer.so"}
    memory = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory(dir=memory) as folder, log.open("w") as output:
        command = [sys.executable, "-m", "tests.fuzz.worker", name, library, folder, corpus]
        run = subprocess.run([*command, *options], env=os.environ | preload, stderr=output)
    text = log.read_text(errors="replace")
    done = re.search(r"^Done \d+ runs.*", text, re.M)
    if run.returncode or not done:
        print(f"{text[-3000:]}\n{name}: FAILED; see {log}", flush=True)
        return False
    edges = re.findall(r"cov: (\d+)", text)[-1]
    print(f"{name}: {done[0]}, {edges} edges", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(NAMES))
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(NAMES):
        parser.error(f"no target is called {unknown.pop()}; there are: {', '.join(NAMES)}")
    if arguments.seconds < 1:
        parser.error("--seconds must be at least 1")
    library = build()
    passed = [fuzz(name, library, arguments.seconds) for name in arguments.targets or NAMES]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
