"""A released path of `otro_client`."""

from otro_base.moved import forward
from otro_client import AsyncTransport, Transport

__all__ = ["AsyncTransport", "Transport"]

forward(
    __name__,
    attesting="otro_client.session.attesting",
    changes="otro_client.session.changes",
    connection="otro_client.session.connection",
    handshake="otro_client.session.handshake",
    profile="otro_client.session.profile",
    chat="otro_client.chat",
    proxy="otro_client.proxy",
    transports="otro_client.transports",
)
