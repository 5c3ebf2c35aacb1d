"""An OpenAI endpoint on loopback, in front of an attested service."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from otro_client.apis.app import create_gateway
from otro_client.session.attesting import AttestingTransport
from otro_protocol.http.server import serving


@asynccontextmanager
async def serving_proxy(
    folder: Path,
    listener: socket.socket,
    *,
    overlap: bool = True,
    unsafe_structured_output: bool = False,
) -> AsyncIterator[str]:
    """Gives the block the proxy's URL, once the service has been attested."""
    transport = AttestingTransport(folder)
    async with transport.client() as client:
        await transport.check()
        gateway = await create_gateway(
            client, overlap=overlap, unsafe_structured_output=unsafe_structured_output
        )
        async with serving(gateway, listener) as url:
            yield url
