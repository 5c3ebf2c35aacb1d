"""Carries the gateway's requests, each on a connection whose key has been attested."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import httpcore
import httpx

from otro_attestation.checklist import Checklist
from otro_attestation.verify import Verified
from otro_base.errors import UnavailableError, UsageError
from otro_client.session import handshake
from otro_client.session.connection import Connection, failing_as_unavailable
from otro_client.session.profile import Profile, load_key

ATTESTATION_SECONDS = 3600.0
_MAX_IDLE = 256

log = logging.getLogger("otro")


@dataclass(repr=False)
class _Guest:
    verified: Verified
    attested_at: tuple[float, float]
    token: str | None = None
    session_due: float = 0

    @property
    def is_current(self) -> bool:
        """The wall clock can be set back, and the monotonic one stops while a laptop sleeps."""
        wall, monotonic = self.attested_at
        return max(time.time() - wall, time.monotonic() - monotonic) < ATTESTATION_SECONDS


class AttestingTransport(httpx.AsyncBaseTransport):
    """Raises AttestationError. The profile is read anew each time a guest is attested, and the key
    for each session, so neither an approval nor a new key needs a restart."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        profile = Profile.load(folder)
        self.url, self._model = profile.url, profile.model
        self._guests: dict[bytes, _Guest] = {}
        self._handshakes: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._idle: deque[Connection] = deque()

    def client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(transport=self, base_url=self.url, timeout=None, trust_env=False)

    async def check(self) -> None:
        """Goes through the handshake now, so that a command can fail before it serves."""
        connection = await Connection.open(self.url)
        try:
            await self._session(connection)
        finally:
            await connection.close()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await self._send(await self._reuse() or await Connection.open(self.url), request)
        except UnavailableError:
            # The replica may have gone since the last request. Nothing of an answer has come yet.
            return await self._send(await Connection.open(self.url), request)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _send(self, connection: Connection, request: httpx.Request) -> httpx.Response:
        body, kind = await request.aread(), request.headers.get("content-type")

        async def send(token: str) -> httpcore.Response:
            headers = {"authorization": f"Bearer {token}"} | (
                {"content-type": kind} if kind else {}
            )
            return await connection.send(request.method, request.url.path, body, headers)

        try:
            response = await send(token := await self._session(connection))
            if response.status == 401:
                with failing_as_unavailable(request.url):
                    await response.aread()
                await response.aclose()
                response = await send(await self._session(connection, refused=token))
        except BaseException:
            await connection.close()
            raise
        stream = _Body(response, connection, self)
        return httpx.Response(response.status, headers=response.headers, stream=stream)

    async def _session(self, connection: Connection, refused: str | None = None) -> str:
        """The token for this connection's key. Nothing else leads to sending on a connection."""
        async with self._handshakes.setdefault(connection.tls_key, asyncio.Lock()):
            guest = self._guests.get(connection.tls_key)
            if guest is None or not guest.is_current:
                guest = await self._attest(connection)
            if guest.token is None or guest.token == refused or time.time() > guest.session_due:
                guest.token = None
                key = load_key(self._folder)
                session = await handshake.open_session(connection, guest.verified, key)
                guest.token, guest.session_due = session.token, time.time() + 0.9 * session.seconds
            return guest.token

    async def _attest(self, connection: Connection) -> _Guest:
        started = time.time(), time.monotonic()
        profile = Profile.load(self._folder)
        if (profile.url, profile.model) != (self.url, self._model):
            # The gateway holds the chat template of the model that it started with.
            detail = "the profile now names another address or model"
            raise UsageError(detail, "Start the proxy or the program again.")
        verified = await handshake.attest(connection, profile, Checklist())
        runs = verified.release.name, verified.configuration.model.name
        if verified.simulated:
            log.warning("Attested %s with %s. SIMULATED evidence: NOT CONFIDENTIAL.", *runs)
        else:
            log.info("Attested %s with %s.", *runs)
        self._guests = {key: guest for key, guest in self._guests.items() if guest.is_current}
        guest = self._guests[connection.tls_key] = _Guest(verified, started)
        return guest

    async def _reuse(self) -> Connection | None:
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


@dataclass(repr=False)
class _Body(httpx.AsyncByteStream):
    response: httpcore.Response
    connection: Connection
    transport: AttestingTransport

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with failing_as_unavailable(httpx.URL(self.transport.url)):
            async for chunk in self.response.aiter_stream():
                yield chunk

    async def aclose(self) -> None:
        await self.response.aclose()
        await self.transport.release(self.connection)
