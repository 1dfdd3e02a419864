"""Background threads that overlap loading with computation."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from os import cpu_count
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch_map(
    function: Callable[[Item], Result], items: Iterable[Item], max_workers: int = 16
) -> Iterator[Result]:
    """Like `map`, but compute up to one result for each worker thread in advance."""
    worker_count = min(cpu_count() or 1, max_workers)
    futures: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(worker_count) as pool:
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > worker_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def prefetch_iterator(items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items` while a thread computes the next one. No item may be None."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: next(items, None))
        while (item := future.result()) is not None:
            future = pool.submit(lambda: next(items, None))
            yield item
