"""Grammars as tensors. The CPU only ever copies a table whole.

`otro_protocol.automaton` says what a table means. Everything else here is public: a vocabulary's
symbols, and the sizes of things. This needs only torch, so that a bare machine can test it.
"""
