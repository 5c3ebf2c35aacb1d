"""Collects and verifies the evidence of what an OTRO appliance runs.

Only modules that have `__all__` are public, and the others are private: docs/python-api.md.
"""

from otro_base.moved import forward

forward(
    __name__,
    files="otro_base.files",
    schema="otro_base.schema",
    keys="otro_base.keys",
    wire="otro_protocol.wire",
    onboarding="otro_protocol.onboarding",
    drain="otro_protocol.drain",
    configuration="otro_protocol.configuration",
    cli="otro_client.cli",
)
