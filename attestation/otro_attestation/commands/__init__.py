"""A released path of `otro_client.commands`."""

from otro_base.moved import forward

forward(
    __name__,
    client="otro_client.commands.client",
    collateral="otro_client.commands.collateral",
    evidence="otro_client.commands.evidence",
    options="otro_client.commands.options",
    outcome="otro_client.commands.outcome",
    policy="otro_client.commands.policy",
    release="otro_client.commands.release",
    tenants="otro_client.commands.tenants",
)
