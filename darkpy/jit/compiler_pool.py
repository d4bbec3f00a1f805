"""Share kernels out among compiler processes, or compile them here where none can be started.

Run as a module, this is such a process. It reads pickled requests from stdin, and answers on a
pipe of its own, since anything may print to stdout: a `sitecustomize`, a debugger, a library.
"""

import contextlib
import gc
import os
import pickle
import re
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from darkpy import limits
from darkpy.errors import DarkpyError
from darkpy.jit.machine import usable_cores
from darkpy.jit.store import KernelName, ObjectCode
from darkpy.jit.target import Target

MOST_PROCESSES = 6
PROCESS_BYTES = 250 << 20  # each holds about 200 MB
PYTHON_NAME = r"(?i)(platform-)?python[\w.]*"

Compiled = dict[KernelName, ObjectCode]


def compile_all(kernels: Sequence[KernelName], machine: Target) -> Compiled:
    compiled: Compiled = {}
    if _executable_is_python():
        waiting = deque(kernels)
        fitting = max(1, limits.available_memory() // PROCESS_BYTES)
        count = min(usable_cores(), MOST_PROCESSES, fitting, len(kernels))
        with ThreadPoolExecutor(count) as pool:
            try:
                for share in [pool.submit(_compile_share, waiting, machine) for _ in range(count)]:
                    compiled |= share.result()
            finally:
                waiting.clear()  # after Ctrl-C, each process ends with the kernel that it has
    for kernel in kernels:
        if kernel not in compiled:
            compiled[kernel] = _compile_here(kernel, machine)
    return compiled


def _executable_is_python() -> bool:
    """In a frozen or embedding program it is that program, which must not be started again."""
    name = os.path.basename(sys.executable or "")
    return not getattr(sys, "frozen", False) and bool(re.fullmatch(PYTHON_NAME, name))


def _compile_here(kernel: KernelName, machine: Target) -> ObjectCode:
    from darkpy.jit import compiler, language

    if machine != language.TARGET:
        raise DarkpyError("set DARKPY_TARGET and DARKPY_CHECK_BOUNDS before this program starts")
    return ObjectCode(*compiler.compile_kernel(*kernel, machine))


def _compile_share(waiting: deque[KernelName], machine: Target) -> Compiled:
    """Have one process take kernels until none wait. It takes none if it cannot do our work."""
    compiled: Compiled = {}
    with contextlib.ExitStack() as stack:
        try:
            process, replies = stack.enter_context(_compiler_process())
        except OSError:
            return compiled
        assert process.stdin and process.stdout
        printed = stack.enter_context(ThreadPoolExecutor(1)).submit(process.stdout.read)
        stack.callback(process.stdin.close)  # which ends the process, and so the reading
        if _next_message(replies) != (sys.version, machine):
            return compiled
        while kernel := _next_waiting(waiting):
            _send(tuple(kernel), process.stdin)
            if not (code := _next_message(replies)):
                last_words = printed.result().decode(errors="replace")
                raise RuntimeError(f"the compiler failed on {kernel}:\n{last_words}")
            compiled[kernel] = code
    return compiled


def _next_waiting(waiting: deque[KernelName]) -> KernelName | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _send(message: Any, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _next_message(pipe: IO[bytes]) -> Any:
    """None once the other side has gone."""
    try:
        return pickle.load(pipe)
    except EOFError:
        return None


@contextlib.contextmanager
def _compiler_process() -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """A new process, and the pipe that it answers on."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    environment.update(NUMBA_OPT="0", PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
    reading, writing = os.pipe()
    with open(reading, "rb") as replies:
        try:
            handle, options = _passing(writing)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "darkpy.jit.compiler_pool", str(handle)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                **options,
            )
        finally:
            os.close(writing)
        with process:
            yield process, replies


# `_passing` gives the number by which a child will know a pipe, and the options for `Popen` that
# hand it over. They also keep Ctrl-C from the child: that is for the parent to handle.
if sys.platform == "win32":
    import msvcrt

    def _passing(descriptor: int) -> tuple[int, dict[str, Any]]:
        handle = msvcrt.get_osfhandle(descriptor)
        os.set_handle_inheritable(handle, True)
        return handle, {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW,
        }

    def _received(handle: int) -> int:
        return msvcrt.open_osfhandle(handle, os.O_WRONLY)

else:

    def _passing(descriptor: int) -> tuple[int, dict[str, Any]]:
        return descriptor, {"pass_fds": [descriptor], "start_new_session": True}

    def _received(handle: int) -> int:
        return handle


def serve(handle: int) -> None:
    """Say which Python this is and what it compiles for, then answer until stdin closes."""
    gc.disable()  # searching for garbage takes a fifth of the time, if it starts by itself
    sys.modules["scipy"] = None  # type: ignore[assignment]  # which Numba would import, for nothing
    from darkpy.jit import compiler
    from darkpy.jit.language import TARGET

    compiler.skip_numbas_own_code()
    with open(_received(handle), "wb") as replies:
        _send((sys.version, TARGET), replies)
        while kernel := _next_message(sys.stdin.buffer):
            _send(_compile_here(kernel, TARGET), replies)
            gc.collect(0)
    os._exit(0)  # the parent waits, and need not while every object is freed


if __name__ == "__main__":
    serve(int(sys.argv[1]))
