"""What tenant, operator and guest send each other. Nothing here reads a tenant's text.

Only modules that have `__all__` are public, and the others are private: docs/python-api.md.
"""
