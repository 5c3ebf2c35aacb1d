"""Both halves in one process, joined over loopback. This protects nothing from the host."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Unpack

import httpx

from otro_client.apis.app import create_gateway
from otro_client.apis.options import Options
from otro_protocol.http.server import listen, serving
from otro_service.inference.pipeline import Pipeline
from otro_service.routes.common import create_guest


@asynccontextmanager
async def serving_both_halves(
    pipeline: Pipeline, listener: socket.socket, **options: Unpack[Options]
) -> AsyncIterator[str]:
    """Gives the block the gateway's URL."""
    unlimited = httpx.Limits(max_connections=None, max_keepalive_connections=20)
    async with (
        serving(create_guest(pipeline), listen()) as guest_url,
        httpx.AsyncClient(
            base_url=guest_url, timeout=None, limits=unlimited, trust_env=False
        ) as client,
    ):
        gateway = await create_gateway(client, **options)
        async with serving(gateway, listener) as url:
            yield url
