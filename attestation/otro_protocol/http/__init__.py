"""The HTTP server that the guest and the tenant's proxy share. It only moves bytes."""
