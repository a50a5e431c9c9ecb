"""The child process of `precheck`: it compiles each input line, and prints the error and the time.

A grammar that takes too much time, stack or memory kills it. It imports nothing of sdcp.
"""

import json
import resource
import signal
import sys
import threading
import time

from llguidance import LLMatcher, LLTokenizer

CPU_S = 1.0
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 4 << 20  # half of what the threads of the roles have


def _compile_error(grammar: str, tokenizer: LLTokenizer) -> str:
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if matcher.is_error():  # perhaps only because it names tokens of another vocabulary
        return LLMatcher.validate_grammar(grammar)
    matcher.compute_bitmask()
    return matcher.get_error()


def _serve() -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_S)
        began = time.process_time()
        error = _compile_error(json.loads(line), tokenizer)
        print(json.dumps([error, time.process_time() - began]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] < 0:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
