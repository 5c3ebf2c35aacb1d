"""Short blocking calls, taken to a thread together.

An engine step ends with a token for every stream. Decoding one takes less time than a trip to a
thread, but may have to wait for a copy, which the event loop must not.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_Call = tuple[Callable[[], Any], asyncio.Future[Any]]


class Batched:
    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self._pending: dict[asyncio.AbstractEventLoop, list[_Call]] = {}

    async def call(self, function: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        if loop not in self._pending:
            self._pending[loop] = []
            loop.call_soon(lambda: self._threads.submit(_run, loop, self._pending.pop(loop)))
        result: asyncio.Future[T] = loop.create_future()
        self._pending[loop].append((function, result))
        return await result


def _run(loop: asyncio.AbstractEventLoop, calls: list[_Call]) -> None:
    outcomes: list[tuple[Callable[[Any], None], object]] = []
    for function, result in calls:
        try:
            outcomes.append((result.set_result, function()))
        except Exception as error:
            outcomes.append((result.set_exception, error))

    def deliver() -> None:
        for (_, result), (settle, value) in zip(calls, outcomes, strict=True):
            if not result.done():
                settle(value)

    loop.call_soon_threadsafe(deliver)
