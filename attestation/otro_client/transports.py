"""The gateway inside the caller's own process, as a transport for the `openai` SDK."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

import httpx
from starlette.types import ASGIApp, Message

from otro_client.apis.app import create_lazy_gateway
from otro_client.session.attesting import AttestingTransport
from otro_client.session.profile import find_folder

T = TypeVar("T")


class AsyncTransport(httpx.AsyncBaseTransport):
    """Answers OpenAI's routes from the profile's service, whatever host a request names.

    `profile` is the folder that `otro onboard` wrote. Use it on one asyncio event loop.
    """

    def __init__(
        self,
        profile: str | os.PathLike[str] | None = None,
        *,
        overlap: bool = True,
        unsafe_structured_output: bool = False,
    ) -> None:
        self._guest = AttestingTransport(find_folder(profile)).client()
        self._gateway = create_lazy_gateway(
            self._guest, overlap=overlap, unsafe_structured_output=unsafe_structured_output
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        exchange = await self._begin(request, await request.aread())

        class Body(_library(request).AsyncByteStream):  # type: ignore[misc]
            async def __aiter__(self) -> AsyncIterator[bytes]:
                while (chunk := await exchange.read()) is not None:
                    yield chunk

            async def aclose(self) -> None:
                await exchange.close()

        return exchange.response(Body())

    async def aclose(self) -> None:
        await self._guest.aclose()

    async def _begin(self, request: httpx.Request, body: bytes) -> "_Exchange":
        exchange = _Exchange(self._gateway, request, body)
        try:
            await exchange.read_head()
        except BaseException:
            await exchange.close()
            raise
        return exchange


class Transport(httpx.BaseTransport):
    """`AsyncTransport` for synchronous clients. It runs in a thread, and threads may share it."""

    def __init__(
        self,
        profile: str | os.PathLike[str] | None = None,
        *,
        overlap: bool = True,
        unsafe_structured_output: bool = False,
    ) -> None:
        self._transport = AsyncTransport(
            profile, overlap=overlap, unsafe_structured_output=unsafe_structured_output
        )
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="otro-transport", daemon=True)
        self._thread.start()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        exchange, wait, loop = self._begin(request), self._wait, self._loop

        class Body(_library(request).SyncByteStream):  # type: ignore[misc]
            def __iter__(self) -> Iterator[bytes]:
                while (chunk := wait(exchange.read())) is not None:
                    yield chunk

            def close(self) -> None:
                # Without waiting: the garbage collector may call this in the loop's own thread.
                if not loop.is_closed():
                    loop.call_soon_threadsafe(exchange.cancel)

        return exchange.response(Body())

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def _begin(self, request: httpx.Request) -> "_Exchange":
        return self._wait(self._transport._begin(request, request.read()))

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
            runner.run(self._transport.aclose())

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._thread.is_alive():
            work.close()
            raise RuntimeError("This transport is closed, or was made before the process forked.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


class _Exchange:
    """One call of an ASGI application. httpx's own ASGI transport would not stream the answer."""

    def __init__(self, app: ASGIApp, request: httpx.Request, body: bytes) -> None:
        self._request = request
        self._head: Message = {}
        self._unread = [{"type": "http.request", "body": body}]
        self._messages: asyncio.Queue[Message | Exception | None] = asyncio.Queue(16)
        self._task = asyncio.create_task(self._run(app))

    async def read_head(self) -> None:
        self._head = await self._next() or {}

    def response(self, body: Any) -> httpx.Response:
        status, headers = self._head["status"], self._head["headers"]
        response: httpx.Response = _library(self._request).Response(
            status, headers=headers, stream=body
        )
        return response

    async def read(self) -> bytes | None:
        message = await self._next()
        return None if message is None else bytes(message["body"])

    def cancel(self) -> None:
        self._task.cancel()

    async def close(self) -> None:
        self.cancel()
        await asyncio.wait([self._task])

    async def _next(self) -> Message | None:
        try:
            async with asyncio.timeout(self._request.extensions.get("timeout", {}).get("read")):
                message = await self._messages.get()
        except TimeoutError:
            timeout = _library(self._request).ReadTimeout
            raise timeout("The guest did not answer in time.", request=self._request) from None
        if isinstance(message, Exception):
            raise message
        return message

    async def _receive(self) -> Message:
        return self._unread.pop() if self._unread else await asyncio.Future[Message]()

    async def _run(self, app: ASGIApp) -> None:
        scope = {
            "type": "http",
            "method": self._request.method,
            "path": self._request.url.path,
            "query_string": self._request.url.query,
            "headers": [(b"host", b"localhost")],
        }
        try:
            await app(scope, self._receive, self._messages.put)
        except Exception as error:
            await self._messages.put(error)
        else:
            await self._messages.put(None)


def _library(request: httpx.Request) -> Any:
    """The SDK's clients are built on httpx or on its fork httpx2, and each wants its own types."""
    return sys.modules[type(request).__module__.partition(".")[0]]
