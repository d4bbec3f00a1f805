"""The loop that threads run, without the GIL, to work through a program's table.

`program.py` writes the table. A step is a set of independent tasks, and ends when all are done. A
task is a run of rows. For each row, each of the step's calls is made with that row's arguments.

Memory order matters on Arm. Every atomic here is sequentially consistent, and all else that
threads share is handed over by one of three pairs:
- The job, its table and its input are written before JOB is, and read after JOB is loaded.
- A task's results are written before its step's `done` is added to, and read after that is full.
- A worker adds to HELPERS and then loads JOB; thread 0 clears JOB and then loads HELPERS. So one
  sees the other, and the job outlives its helpers. Acquire and release alone would not ensure that.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from darkpy.backends.cpu.kernels import table as layout
from darkpy.jit import emit
from darkpy.jit.emit import INT32, INT64
from darkpy.jit.language import TARGET, inline, intrinsic, kernel

Words = Any  # a pointer to int64
SPINS = 300  # about 5 microseconds of waiting before a thread offers its core to others
LINGER = 1500  # yields before an idle worker goes back to sleep: about half a millisecond


@kernel
def runner(mailbox_address: int, job_address: int, thread: int, yield_address: int) -> None:
    """Thread 0 runs its job, helped by whoever has seen it in the mailbox. The others help."""
    mailbox = words_at(mailbox_address)
    finished = idle = 0
    while idle < SPINS + LINGER:
        if thread:
            if atomic_load(mailbox, layout.POSTED) == finished:
                idle = _wait(idle, yield_address)
                continue
            atomic_add(mailbox, layout.HELPERS, 1)  # from here on the job's memory stays alive
            finished, idle = atomic_load(mailbox, layout.POSTED), 0
            job_address = atomic_load(mailbox, layout.JOB)
        else:
            atomic_add(mailbox, layout.JOB, job_address)
            atomic_add(mailbox, layout.POSTED, 1)
        if job_address and thread < words_at(job_address)[layout.THREADS]:
            _work(words_at(job_address), thread, yield_address)
        if not thread:
            atomic_add(mailbox, layout.JOB, -job_address)
            while atomic_load(mailbox, layout.HELPERS):
                idle = _wait(idle, yield_address)
            return
        atomic_add(mailbox, layout.HELPERS, -1)


@inline
def _wait(waited: int, yield_address: int) -> int:
    if waited < SPINS:
        pause()
    else:
        call(yield_address, words_at(0))
    return waited + 1


@inline
def _work(job: Words, thread: int, yield_address: int) -> None:
    table, counters = words_at(job[layout.TABLE]), words_at(job[layout.COUNTERS])
    threads = job[layout.THREADS]
    arguments = stack_words()
    mode = set_float_mode(FLUSH_DENORMALS)
    for step in range(job[layout.FIRST_STEP], job[layout.END_STEP]):
        record = step * layout.STEP_WORDS
        tasks, starts = table[record], table[record + 1]
        done = step * (threads + 1) * layout.LINE
        completed = 0
        # A thread begins with its own share, so its part of a map stays in its cache from step to
        # step. Then it takes what is left of the other shares.
        for turn in range(threads):
            share = (thread + turn) % threads
            claimed = done + (share + 1) * layout.LINE
            first = (share * tasks + threads - 1) // threads
            end = ((share + 1) * tasks + threads - 1) // threads
            while first + atomic_load(counters, claimed) < end:
                task = first + atomic_add(counters, claimed, 1)
                if task < end:
                    for row in range(table[starts + task], table[starts + task + 1]):
                        if _run_row(table, record, row, thread, arguments):
                            job[layout.FAILED_STEP] = step
                    completed += 1
        if completed:
            atomic_add(counters, done, completed)
        waited = 0
        while atomic_load(counters, done) < tasks:
            waited = _wait(waited, yield_address)
    set_float_mode(mode)


@inline
def _run_row(table: Words, record: int, row: int, thread: int, arguments: Words) -> int:
    failed = 0
    at = table[record + 2]
    for _ in range(table[record + 3]):
        function, count, varying, rows = table[at], table[at + 1], table[at + 2], table[at + 3]
        words = at + layout.CALL_WORDS
        shifts, slots = words + count, words + 2 * count
        at = slots + varying
        values = rows + row * (varying + 1)
        if table[values]:  # this row makes the call
            for i in range(count):
                arguments[i] = table[words + i] + thread * table[shifts + i]
            for i in range(varying):
                arguments[table[slots + i]] += table[values + 1 + i]
            failed |= call(function, arguments)
    return failed


POINTER = types.CPointer(types.int64)
FLUSH_DENORMALS = 0x9FC0  # MXCSR's default with FTZ and DAZ; denormals are slow on x86


@intrinsic
def words_at(typing: Any, address: Any) -> Any:
    return POINTER(types.int64), lambda c, builder, s, x: builder.inttoptr(x[0], INT64.as_pointer())


@intrinsic
def stack_words(typing: Any) -> Any:
    return POINTER(), lambda c, builder, s, x: cgutils.alloca_once(
        builder, INT64, layout.MOST_WORDS
    )


@intrinsic
def atomic_load(typing: Any, words: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> emit.Value:
        return builder.load_atomic(builder.gep(values[0], [values[1]]), "seq_cst", 8)

    return types.int64(POINTER, types.int64), generate


@intrinsic
def atomic_add(typing: Any, words: Any, index: Any, amount: Any) -> Any:
    """Returns the value from before."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> emit.Value:
        return builder.atomic_rmw("add", builder.gep(values[0], [values[1]]), values[2], "seq_cst")

    return types.int64(POINTER, types.int64, types.int64), generate


@intrinsic
def call(typing: Any, address: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> emit.Value:
        kind = ir.FunctionType(INT32, [INT64.as_pointer()]).as_pointer()
        return builder.zext(builder.call(builder.inttoptr(values[0], kind), [values[1]]), INT64)

    return types.int64(types.int64, POINTER), generate


@intrinsic
def pause(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if TARGET.x86:
            emit.call(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
        elif TARGET.triple.startswith(("aarch64", "arm64")):  # its `yield` takes no time at all
            emit.call(builder, "llvm.aarch64.isb", ir.VoidType(), [INT32(15)])

    return types.void(), generate


@intrinsic
def set_float_mode(typing: Any, mode: Any) -> Any:
    """Set x86's MXCSR register and return its old value. Does nothing on other processors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> emit.Value:
        old, new = (cgutils.alloca_once_value(builder, values[0]) for _ in range(2))
        if TARGET.x86:
            for name, slot in ("stmxcsr", old), ("ldmxcsr", new):
                address = builder.bitcast(slot, cgutils.voidptr_t)
                emit.call(builder, f"llvm.x86.sse.{name}", ir.VoidType(), [address])
        return builder.load(old)

    return types.int32(types.int32), generate
