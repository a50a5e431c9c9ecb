"""Runs the engine's CUDA tests and benchmarks from a wheel, with no network and no Rust.

python -m bench.gpu WHEEL... [--device cpu]

Name the wheel of sdcp, and those of any packages that the machine lacks. Nothing is installed.
"""

import argparse
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

TESTS = Path(__file__).parents[1] / "tests" / "engine"


def unpack(wheels: list[Path], folder: Path) -> None:
    for wheel in wheels:
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
        except (OSError, zipfile.BadZipFile) as error:
            raise SystemExit(f"error: cannot unpack {wheel}: {error}") from None
    if not list(folder.glob("sdcp/_native*.so")):
        raise SystemExit("error: none of the wheels is that of sdcp; `make wheel` builds it")
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = str(folder)


def run_tests(device: str) -> int:
    import pytest

    smoke = [str(TESTS / "torch" / "test_graphs.py"), "-k", "cpu and not flex"]
    chosen = smoke if device == "cpu" else [str(TESTS), "-k", "cuda", "-m", "not models"]
    # The fixtures above this folder need the network stack's packages.
    return int(pytest.main([*chosen, "-q", f"--confcutdir={TESTS}", "-p", "no:cacheprovider"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, nargs="+")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the command out"
    )
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"error: torch {torch.__version__} sees no CUDA device")
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        unpack(args.wheels, Path(scratch, "site"))
        import sdcp
        from bench import gpu_steps

        name = torch.cuda.get_device_name() if args.device == "cuda" else "no GPU: a smoke test"
        print(f"{name}, torch {torch.__version__}, {sdcp.__file__}", flush=True)
        # Figures are still of use when one flag fails its tests.
        failed = run_tests(args.device)
        gpu_steps.report(args.device, Path(scratch))
    if failed:
        raise SystemExit("error: tests failed; see above")


if __name__ == "__main__":
    main()
