"""Compiles schemas to the padded automata that a guest follows: docs/structured-output.md."""
