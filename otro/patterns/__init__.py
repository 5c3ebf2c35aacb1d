"""Compiles a pre-tokenizer's regular expressions to machines that the core runs without branching.

`syntax` parses an expression, with its sets of characters from `characters`. `program` turns the
tree into the steps of a backtracking matcher, `passes` does that matcher's work in one pass from
each end of the text, and `machines` makes the smallest tables of all the passes.
"""
