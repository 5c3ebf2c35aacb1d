"""`otro audit`: what a host can learn from the tokenizer's memory accesses. See docs/audit.md.

The whole package is private, so use its commands: docs/python-api.md.
"""
