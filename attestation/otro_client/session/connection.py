"""One TLS connection, and the key at its other end.

It never reconnects, so whatever is sent on it goes to the holder of that key.
"""

import asyncio
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import httpcore
import httpx
from cryptography import x509

from otro_base.errors import UnavailableError, refusing
from otro_base.reasons import Reason
from otro_client.session.silence import Patience, for_lookup
from otro_protocol.onboarding import tls_key_of

CONNECT_SECONDS = 15.0
EXCHANGE_SECONDS = 30.0
# Less than the guest's, so that no connection is reused just as the guest closes it.
_IDLE_SECONDS = 10.0

_REMEDY = "Check the address, and ask the operator whether the service is up."


class Connection:
    def __init__(self, url: httpx.URL, stream: httpcore.AsyncNetworkStream, tls_key: bytes) -> None:
        self.tls_key, self._url = tls_key, url
        origin = httpcore.URL(str(url)).origin
        self._http = httpcore.AsyncHTTP11Connection(origin, stream, _IDLE_SECONDS)

    @classmethod
    async def open(cls, address: str) -> Self:
        url = httpx.URL(address)
        # No authority vouches for a guest: its evidence does, for the key that TLS proves it holds.
        # Unlike the default context, this one ignores SSLKEYLOGFILE.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        host, network = url.raw_host.decode(), httpcore.AnyIOBackend()
        with failing_as_unavailable(url):
            stream = await network.connect_tcp(host, url.port or 443, CONNECT_SECONDS)
            try:
                stream = await stream.start_tls(context, host, CONNECT_SECONDS)
                certificate = stream.get_extra_info("ssl_object").getpeercert(binary_form=True)
                with refusing(Reason.TLS_KEY_MISMATCH, "the TLS certificate does not parse"):
                    return cls(url, stream, tls_key_of(x509.load_der_x509_certificate(certificate)))
            except BaseException:
                await stream.aclose()
                raise

    @property
    def is_reusable(self) -> bool:
        return self._http.is_idle() and not self._http.has_expired()

    async def send(
        self, method: str, route: str, body: bytes, headers: dict[str, str], patience: Patience
    ) -> httpcore.Response:
        """Read the response inside `failing_as_unavailable`, and close it."""
        headers = {"host": self._url.netloc.decode(), "content-length": str(len(body)), **headers}
        url = str(self._url.join(route))
        limits = {"write": patience.before, "read": patience.before}
        request = httpcore.Request(
            method, url, headers=[*headers.items()], content=body, extensions={"timeout": limits}
        )
        with failing_as_unavailable(self._url):
            response = await self._http.handle_async_request(request)
        limits["read"] = patience.after  # httpcore looks again when it begins to read the body.
        return response

    async def read(self, response: httpcore.Response) -> bytes:
        """The whole body, of a guest that has been verified."""
        try:
            with failing_as_unavailable(self._url):
                return await response.aread()
        finally:
            await response.aclose()

    async def exchange(
        self, route: str, body: bytes, limit: int, headers: dict[str, str] | None = None
    ) -> tuple[int, bytes, httpx.Headers]:
        """A step of the handshake. The peer may be anyone, so time and size are bounded."""
        answer = bytearray()
        with failing_as_unavailable(self._url):
            async with asyncio.timeout(EXCHANGE_SECONDS):
                response = await self.send("POST", route, body, headers or {}, for_lookup())
                try:
                    async for chunk in response.aiter_stream():
                        answer += chunk
                        if len(answer) > limit:
                            raise UnavailableError(f"{self._url} answered at length", _REMEDY)
                finally:
                    await response.aclose()
        return response.status, bytes(answer), httpx.Headers(response.headers)

    def unexpected(self, status: int, answer: bytes) -> UnavailableError:
        # A peer that is not verified doesn't get to put its own sentences before the user.
        code = re.search(rb'"code": ?"([a-z_]{1,24})"', answer)
        cause = f" ({code[1].decode()})" if code else ""
        return UnavailableError(f"{self._url} answered with status {status}{cause}", _REMEDY)

    async def close(self) -> None:
        await self._http.aclose()


@contextmanager
def failing_as_unavailable(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except (httpcore.ReadTimeout, httpcore.WriteTimeout, TimeoutError) as error:
        raise UnavailableError(f"the connection to {url} has gone silent", _REMEDY) from error
    except (httpcore.NetworkError, httpcore.TimeoutException, OSError) as error:
        cause = str(error) or type(error).__name__
        raise UnavailableError(f"the connection to {url} failed: {cause}", _REMEDY) from error
    except (httpcore.ProtocolError, httpcore.ConnectionNotAvailable) as error:
        raise UnavailableError(f"the connection to {url} broke off", _REMEDY) from error
