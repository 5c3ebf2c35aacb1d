"""Tells a waiting client that the guest is alive. When it does so depends on the clock alone."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import monotonic

from starlette.types import Message, Scope, Send

from otro_protocol import features
from otro_protocol.http.server import SEND_PROCESSING
from otro_protocol.wire import AnswerHead, Frame, FrameKind


@asynccontextmanager
async def beating(scope: Scope, send: Send) -> AsyncIterator[Send]:
    """Gives the block a `send` for one padded answer, and fills the pauses in it."""
    heart = _Heart(scope["state"][SEND_PROCESSING], send)
    beats = asyncio.create_task(heart.beat())
    try:
        yield heart.send
    finally:
        beats.cancel()


class _Heart:
    def __init__(self, send_processing: Callable[[], None], send: Send) -> None:
        self._send_processing, self._send = send_processing, send
        self._status: int | None = None
        self._head: AnswerHead | None = None
        self._may_send_frame = False
        self._last_sent = monotonic()

    async def send(self, message: Message) -> None:
        self._may_send_frame = False
        await self._send(message)
        self._last_sent = monotonic()
        if message["type"] == "http.response.start":
            self._status = message["status"]
        elif self._status == 200 and message.get("more_body"):
            self._head = self._head or AnswerHead.unpack(message["body"])
            self._may_send_frame = True

    async def beat(self) -> None:
        while True:
            if (wait := self._last_sent + features.HEARTBEAT_SECONDS - monotonic()) > 0:
                await asyncio.sleep(wait)
                continue
            self._last_sent = monotonic()
            if self._status is None:
                # An interim response, so that a refusal can still have its own status.
                self._send_processing()
            elif self._head and self._may_send_frame:
                frame = self._head.pack_frame(Frame(FrameKind.HEARTBEAT))
                await self._send({"type": "http.response.body", "body": frame, "more_body": True})
