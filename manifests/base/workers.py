"""Thread pools that limit the number of pending tasks, and so their memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Pool(ThreadPoolExecutor):
    """Unlike ThreadPoolExecutor, it does not wait for its tasks after an error or Ctrl-C."""

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(wait=kind is None, cancel_futures=True)


class Window:
    """At most `width` pending tasks. `submit` waits when the window is full, to bound memory."""

    def __init__(self, pool: ThreadPoolExecutor, width: int) -> None:
        self._pool, self._width = pool, width
        self._tasks: deque[Future[Any]] = deque()

    def submit(self, task: Callable[[], Outcome]) -> Future[Outcome]:
        while len(self._tasks) >= self._width:
            self._tasks.popleft().result()
        self._tasks.append(self._pool.submit(task))
        return self._tasks[-1]

    def drain(self) -> None:
        while self._tasks:
            self._tasks.popleft().result()


def in_order(
    task: Callable[[Item], Outcome], items: Iterable[Item], width: int
) -> Iterator[Outcome]:
    """`map`, working at most `width` items ahead of the consumer."""
    with Pool(width) as pool:
        ahead: deque[Future[Outcome]] = deque()
        for item in items:
            ahead.append(pool.submit(task, item))
            if len(ahead) >= width:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
