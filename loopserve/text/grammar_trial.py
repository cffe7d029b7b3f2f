"""Tries a grammar in a process of its own first, because a thread that compiles one cannot be stopped.

That process runs this file as a script. So it imports nothing from loopserve, which would take a second.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

MAX_SECONDS = 20.0  # of CPU time, which depends little on the machine's load
STACK_BYTES = 2**29  # of address space. llguidance recurses along chains of rules, and an overflow ends the process


def lark_source(text: str) -> str:
    return json.dumps({"grammars": [{"lark_grammar": text}]})


def tried(text: str, is_gbnf: bool = False) -> str:
    """The source for llguidance, once it has proved quick enough. Most other faults are left for the caller to find.

    GBNF is also converted there, since the converter is slow and holds Python's lock.
    """
    done = subprocess.run(
        [sys.executable, "-P", __file__],
        input=json.dumps([text, is_gbnf, MAX_SECONDS]).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        check=False,
    )
    if done.returncode == -signal.SIGPROF:
        raise ValueError(f"it takes more than the limit of {MAX_SECONDS:g} seconds to compile")
    if done.returncode:
        raise ValueError(done.stderr.decode(errors="replace").strip() or f"its compiler ended with {done.returncode}")
    return done.stdout.decode()


def _compile(text: str, is_gbnf: bool) -> str:
    from llguidance import LLMatcher, LLTokenizer
    from llguidance.gbnf_to_lark import gbnf_to_lark

    source = lark_source(gbnf_to_lark(text)) if is_gbnf else text
    matcher = LLMatcher(LLTokenizer("byte"), source, log_level=0)
    if matcher.is_error():  # perhaps only because this vocabulary lacks the grammar's special tokens
        LLMatcher.validate_grammar(source)
    else:
        matcher.compute_bitmask()
    return source


def _main() -> None:
    text, is_gbnf, seconds = json.load(sys.stdin)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.setitimer(signal.ITIMER_PROF, seconds)
    threading.stack_size(STACK_BYTES)
    try:
        with ThreadPoolExecutor(1) as pool:
            sys.stdout.buffer.write(pool.submit(_compile, text, is_gbnf).result().encode())
    except Exception as error:  # the converter raises no particular type
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
