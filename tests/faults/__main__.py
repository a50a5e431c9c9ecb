"""Runs a real cluster in network namespaces under faults, or for a long time. It needs root."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.faults.campaign import campaign
from tests.faults.cluster import Broken
from tests.faults.rolling import rolling_restart
from tests.faults.soak import soak


def main():
    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--faults", type=_positive(int), metavar="N", help="faults that must hit")
    task.add_argument("--soak", type=_positive(float), metavar="MINUTES", help="look for leaks")
    task.add_argument("--rolling", action="store_true", help="restart every process in turn")
    parser.add_argument("--seed", type=int, default=0, help="decides the faults and the requests")
    parser.add_argument("--keep", action="store_true", help="keep the logs even after a success")
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    folder = Path(tempfile.mkdtemp(prefix="sdcp-faults-"))
    print(f"logs are in {folder}")
    try:
        if given.faults:
            campaign(folder, given.faults, given.seed)
        elif given.rolling:
            rolling_restart(folder, given.seed)
        else:
            soak(folder, given.soak, given.seed)
    except Broken as error:
        sys.exit(f"FAILED: {error}")
    if not given.keep:
        shutil.rmtree(folder)


def _positive(kind):
    def number(text):
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError("must be above 0")
        return value

    return number


main()
