"""What all of OTRO's other packages share: errors, files, schemas and keys.

Only modules that have `__all__` are public, and the others are private: docs/python-api.md.
"""
