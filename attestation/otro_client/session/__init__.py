"""Attests a guest, opens a session with it, and carries padded requests there."""
