"""Loads llama.cpp through llama-cpp-python, for its engine and for its tokenizers."""

import logging
from collections import deque
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from sdcp.errors import SdcpError, one_line

log = logging.getLogger(__name__)

HOW_TO_INSTALL = "install llama.cpp, which is sdcp's extra `llama`"
_TESTED = "0.3.38"  # its bindings follow llama.cpp's C interface, which changes in any release
_ERROR_LEVEL = 4  # of ggml's log

_errors = deque[str](maxlen=3)


def is_installed() -> bool:
    return find_spec("llama_cpp") is not None


def check_version() -> None:
    """Raises SdcpError unless the installed version is the tested one. It loads nothing."""
    if (version := metadata.version("llama-cpp-python")) != _TESTED:
        raise SdcpError(f"sdcp works with llama-cpp-python {_TESTED}, and {version} is installed")


@cache
def bindings() -> Any:
    """The module of C functions, set up so that llama.cpp's own log goes to ours, at debug."""
    try:
        import llama_cpp
    except Exception as error:  # a build for a back end that this machine lacks, too
        raise SdcpError(f"cannot load llama.cpp ({one_line(error)}); {HOW_TO_INSTALL}") from error
    check_version()
    llama_cpp.sdcp_log = llama_cpp.llama_log_callback(_note)  # C keeps no reference to it
    llama_cpp.llama_log_set(llama_cpp.sdcp_log, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


def take_errors() -> str:
    """What llama.cpp has lately logged as errors. Its functions return no cause."""
    said = "; ".join(_errors)
    _errors.clear()
    return said or "it gave no cause"


def _note(level: int, text: bytes, _: object) -> None:
    line = " ".join(text.decode(errors="replace").split())[:200]
    if level == _ERROR_LEVEL:
        _errors.append(line)
    log.debug("%s", line)
