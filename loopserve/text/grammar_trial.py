"""Limits a compilation's stack and time. To limit the time, a large grammar is first tried in a child process.

That process runs this file as a script. So it imports nothing from loopserve, which would take a second.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

MAX_SECONDS = 20.0  # of CPU time, which depends little on the machine's load
# llguidance recurses along chains of rules, and an overflow ends the process. So a stack grows with the source.
_LEAST_STACK_BYTES, _MOST_STACK_BYTES, _STACK_BYTES_PER_CHARACTER = 2**25, 2**29, 2**11  # of address space
_ALL_STACKS_BYTES = 2**30  # beyond this, a compilation waits unless it is small
_PAGE_BYTES = 2**16

T = TypeVar("T")

_turns = threading.Condition()
_stacks: list[int] = []  # the sizes of those in use


def on_deep_stack(work: Callable[[], T], characters: int) -> T:
    """Run the work on a thread with the stack for a source this long. It waits while others hold the memory."""
    growth = characters * _STACK_BYTES_PER_CHARACTER // _PAGE_BYTES * _PAGE_BYTES
    size, is_small = min(_LEAST_STACK_BYTES + growth, _MOST_STACK_BYTES), growth <= _LEAST_STACK_BYTES
    with _turns:  # it also guards `stack_size`, which is a setting of the whole process
        while True:
            _turns.wait_for(lambda: is_small or sum(_stacks) + size <= _ALL_STACKS_BYTES)
            pool, usual = ThreadPoolExecutor(1, "loopserve grammar"), threading.stack_size(size)
            try:
                done = pool.submit(work)
                break
            except RuntimeError:  # the thread cannot start, as under `ulimit`
                if not _stacks:
                    raise ValueError(f"the process cannot get {size >> 20} MiB of stack to compile it") from None
            finally:
                threading.stack_size(usual)
            _turns.wait()
        _stacks.append(size)
    try:
        with pool:
            return done.result()
    finally:
        with _turns:
            _stacks.remove(size)
            _turns.notify_all()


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
    try:
        sys.stdout.buffer.write(on_deep_stack(lambda: _compile(text, is_gbnf), len(text)).encode())
    except Exception as error:  # the converter raises no particular type
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
