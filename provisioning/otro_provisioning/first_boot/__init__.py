"""Learns all that one boot on new hardware can tell, whatever goes wrong in it."""
