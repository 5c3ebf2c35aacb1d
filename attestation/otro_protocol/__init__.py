"""What tenant, operator and guest send each other. Nothing here reads a tenant's text."""
