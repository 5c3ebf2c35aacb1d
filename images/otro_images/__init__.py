"""Builds the guest's image and the model's volume, bit for bit the same on every machine.

The whole package is private, so use its commands: docs/python-api.md.
"""
