"""Turns what any API asks for into padded requests."""
