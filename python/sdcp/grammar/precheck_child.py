"""The child process of `precheck`: it compiles each input line, and prints the error and the time.

A grammar that takes too much time, stack or memory kills it. It imports nothing of sdcp.
"""

import json
import resource
import signal
import sys
import threading
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# For the roles too. An optional property takes four items of a row, so the default of 2,000 fails
# an object with 500 in mid-output. A verbose error quotes the output.
LIMITS = LLParserLimits(max_items_in_row=50_000, verbose_errors=False)
CPU_S = 1.0
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 4 << 20  # half of what the threads of the roles have


def _compile_error(grammar: str, tokenizer: LLTokenizer) -> str:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    if (error := matcher.get_error()).startswith("panic"):  # which validate_grammar does not reach
        return "it has too many rules" if "symbols.len()" in error else error.splitlines()[0]
    if error:  # perhaps only because it names tokens of another vocabulary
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
