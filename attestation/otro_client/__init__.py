"""The tenant's client. It sends a guest nothing but a nonce until the guest has been verified.

client = OpenAI(api_key="unused", http_client=httpx.Client(transport=Transport()))

Only the names in `__all__` here are public, and the modules are private: docs/python-api.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["AsyncTransport", "Transport"]

if TYPE_CHECKING:
    from otro_client.transports import AsyncTransport, Transport
else:

    def __getattr__(name: str) -> object:
        """Imports on first use, because `otro --help` loads this package for its commands."""
        if name not in __all__:
            raise AttributeError(name)
        return getattr(import_module("otro_client.transports"), name)
