"""The child process of `precheck`: it tries grammars, and prints each one's error and time.

An input line has a grammar and how many random bytes to generate from it. A grammar that takes
too much time, stack or memory kills the process. It imports nothing of sdcp.
"""

import json
import random
import resource
import signal
import sys
import threading
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# The roles' limits. With llguidance's defaults, 500 optional properties (four items each) or a
# pattern that counts words beside a maxLength fail in mid-output. Verbose errors quote the output.
LIMITS = LLParserLimits(max_items_in_row=50_000, step_lexer_fuel=2_000_000, verbose_errors=False)
# A model's vocabulary takes more fuel than single bytes do, so a trial has the default, a tenth.
_TRIAL_LIMITS = LLParserLimits(max_items_in_row=LIMITS.max_items_in_row, verbose_errors=False)
CPU_S = 1.0
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 4 << 20  # half of what the threads of the roles have


def _compile_error(grammar: str, steps: int, tokenizer: LLTokenizer) -> str:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_TRIAL_LIMITS if steps else LIMITS)
    if (error := matcher.get_error()).startswith("panic"):  # which validate_grammar does not reach
        return "it has too many rules" if "symbols.len()" in error else error.splitlines()[0]
    if error:  # perhaps only because it names tokens of another vocabulary
        return LLMatcher.validate_grammar(grammar)
    mask, choices = matcher.compute_bitmask(), random.Random(0)
    for _ in range(steps):
        allowed = [byte for byte in range(256) if mask[byte // 8] >> byte % 8 & 1]
        if not allowed or matcher.is_error():
            break
        matcher.consume_token(choices.choice(allowed))
        mask = matcher.compute_bitmask()
    return matcher.get_error()


def _serve() -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_S)
        grammar, steps = json.loads(line)
        began = time.process_time()
        error = _compile_error(grammar, steps, tokenizer)
        print(json.dumps([error, time.process_time() - began]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] < 0:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
