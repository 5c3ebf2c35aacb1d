"""The tenant's client. It sends a guest nothing but a nonce until the guest has been verified.

client = Clients().openai()

Only the names in `__all__` here are public, and the modules are private: docs/python-api.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["AsyncTransport", "Clients", "Transport"]

if TYPE_CHECKING:
    from otro_client.clients import Clients
    from otro_client.transports import AsyncTransport, Transport
else:

    def __getattr__(name: str) -> object:
        """Imports on first use, because `otro --help` loads this package for its commands."""
        if name not in __all__:
            raise AttributeError(name)
        module = "clients" if name == "Clients" else "transports"
        return getattr(import_module(f"otro_client.{module}"), name)
