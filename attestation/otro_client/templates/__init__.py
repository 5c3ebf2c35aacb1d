"""Renders a model's chat template, on the tenant's machine."""
