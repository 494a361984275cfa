"""A thread pool on which jobs with one key run one at a time, and different keys take turns."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class KeyedThreadPool:
    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._queues: dict[Hashable, deque[tuple[Callable[[], Any], Future[Any]]]] = {}
        self._changing = threading.Lock()

    def submit(self, key: Hashable, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changing:
            jobs = self._queues.setdefault(key, deque())
            jobs.append((job, future))
            if len(jobs) == 1:
                self._threads.submit(self._run_first, key)
        return future

    def _run_first(self, key: Hashable) -> None:
        jobs = self._queues[key]
        job, future = jobs[0]
        try:
            future.set_result(job())
        except BaseException as error:  # A panic in llguidance is no `Exception`.
            future.set_exception(error)
        with self._changing:
            jobs.popleft()
            if jobs:
                self._threads.submit(self._run_first, key)
            else:
                del self._queues[key]
