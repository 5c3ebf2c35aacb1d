"""The service as a process beside the tenant's client. The guest's image leaves this out."""
