"""Leaves a load balancer without refusing a request.

A draining guest fails its health check, so it gets no new connections, and closes each of the old
ones after its next answer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from starlette.types import Message, Send

from otro_protocol.drain import DrainOrder
from otro_protocol.wire import ApiError


class Drain:
    def __init__(self, boot: str, operator_key: bytes) -> None:
        self.draining = False
        self._boot, self._operator_key = boot, operator_key
        self._serial = self._requests = 0
        self._last_activity = monotonic()

    def obey(self, order: DrainOrder) -> None:
        if order.serial <= self._serial or not order.is_for(self._boot, self._operator_key):
            message = "The order is used, or the operator did not sign it for this boot."
            raise ApiError(message, code="invalid_order")
        self.draining, self._serial = order.draining, order.serial
        self._last_activity = monotonic()

    def check_ready(self) -> None:
        if self.draining:
            raise ApiError("The operator is draining this guest.", status=503, code="draining")

    @property
    def quiet_seconds(self) -> float:
        """Since the last order or the end of the last request. Zero while one is under way."""
        return 0 if self._requests else monotonic() - self._last_activity

    @contextmanager
    def answering(self, send: Send) -> Iterator[Send]:
        async def send_and_close(message: Message) -> None:
            if self.draining and message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            await send(message)

        self._requests += 1
        try:
            yield send_and_close
        finally:
            self._requests -= 1
            self._last_activity = monotonic()
