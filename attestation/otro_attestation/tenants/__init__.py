"""A released path of `otro_protocol.tenants`."""

from otro_base.moved import forward
from otro_protocol.tenants import Limits, SignedTenants, Tenant, Tenants

__all__ = ["Limits", "SignedTenants", "Tenant", "Tenants"]

forward(
    __name__,
    file="otro_client.operator.tenants_file",
    replicas="otro_client.operator.replicas",
)
