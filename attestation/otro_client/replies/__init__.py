"""Reads what a model writes: its reasoning, its content and its calls."""
