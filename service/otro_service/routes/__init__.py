"""What tenants and the operator reach over HTTP."""
