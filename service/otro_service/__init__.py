"""The inference service that runs in the guest.

Only modules that have `__all__` are public, and the others are private: docs/python-api.md.
"""

from otro_base.moved import forward

forward(
    __name__,
    pipeline="otro_service.inference.pipeline",
    prefill="otro_service.inference.prefill",
    batched="otro_service.inference.batched",
    admission="otro_service.tenancy.admission",
    quotas="otro_service.tenancy.quotas",
    drain="otro_service.tenancy.drain",
    app="otro_service.routes.common",
    tenant_routes="otro_service.routes.tenant",
    operator_routes="otro_service.routes.operator",
    metrics="otro_service.routes.metrics",
    cli="otro_service.local.cli",
    terminal="otro_service.local.terminal",
    simulated="otro_service.local.simulated",
)
