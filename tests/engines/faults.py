"""Lets a test break rollback in a running server, by writing the kind of fault to a file."""

import os
from pathlib import Path

VARIABLE = "ROLLBACK_FAULT_FILE"


def is_broken(kind):
    file = Path(os.environ.get(VARIABLE, ""))
    return file.is_file() and file.read_text() == kind
