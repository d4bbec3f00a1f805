"""Work on many items with several threads, and give the results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from darkpy.errors import DarkpyError

AHEAD = 8  # items for each thread that may be begun before the first of them is read


def in_order[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int = AHEAD
) -> Iterator[Result]:
    """If `items` raises a `DarkpyError`, as a cut video does, the earlier results come first."""
    from concurrent.futures import Future, ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads, "darkpy")
    pending: deque[Future[Result]] = deque()
    failures: list[DarkpyError] = []
    try:
        for item in _until_failure(items, failures):
            pending.append(pool.submit(work, item))
            if len(pending) > ahead * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        if failures:
            raise failures[0]
    finally:
        pool.shutdown(cancel_futures=True)


def _until_failure[Item](items: Iterable[Item], failures: list[DarkpyError]) -> Iterator[Item]:
    try:
        yield from items
    except DarkpyError as problem:
        failures.append(problem)
