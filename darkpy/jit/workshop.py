"""Share kernels out among compiler processes."""

import os
import pickle
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from darkpy.jit.machine import usable_cores

MOST_PROCESSES = 6  # each holds about 200 MB


def compile_all(kernels: list[Any]) -> list[tuple[Any, Any]]:
    """Pair each (module, name, variant) with its (argument kinds, object code)."""
    waiting = deque(kernels)
    processes = min(usable_cores(), MOST_PROCESSES, len(kernels))
    with ThreadPoolExecutor(processes) as pool:
        try:
            shares = list(pool.map(_compile_share, [waiting] * processes))
        finally:
            waiting.clear()
    return [pair for share in shares for pair in share]


def _compile_share(waiting: deque[Any]) -> list[tuple[Any, Any]]:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    # The compiler optimises each kernel whole, so Numba's own passes would only add time.
    environment.update(NUMBA_OPT="0", PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
    done: list[tuple[Any, Any]] = []
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "darkpy.jit.compiler"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,  # Ctrl-C is for the parent to handle
    ) as process:
        assert process.stdin and process.stdout
        while True:
            try:
                kernel = waiting.popleft()
            except IndexError:
                return done
            pickle.dump(tuple(kernel), process.stdin)
            process.stdin.flush()
            try:
                done.append((kernel, pickle.load(process.stdout)))
            except EOFError:
                raise RuntimeError(f"the compiler failed on {kernel}") from None
