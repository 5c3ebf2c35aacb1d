"""Connections that wait for their next request."""

from collections import deque

from otro_client.session.connection import Connection

_MAX_IDLE = 256


class IdleConnections:
    def __init__(self) -> None:
        self._idle: deque[Connection] = deque()

    async def take(self) -> Connection | None:
        while self._idle and not self._idle[0].is_reusable:
            await self._idle.popleft().close()
        while self._idle:
            if (connection := self._idle.pop()).is_reusable:
                return connection
            await connection.close()
        return None

    async def release(self, connection: Connection) -> None:
        if connection.is_reusable and len(self._idle) < _MAX_IDLE:
            self._idle.append(connection)
        else:
            await connection.close()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()
