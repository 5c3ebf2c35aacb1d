"""Makes texts with the same public values, and compares their traces."""

from otro_audit.compare import differences


def with_equal_counts(count, texts):
    target = max(count(text + "1a") for text in texts) + 4
    for text in texts:
        while count(text) < target:
            text += "a" if text.endswith("1") else "1"
        assert count(text) == target
        yield text


def differing(traces):
    """What `differences` finds, and last "otro_read_slots" if the ORAM read other slots."""
    slots = {trace.slots.tobytes() for trace in traces}
    return differences(traces) + ["otro_read_slots"] * (len(slots) > 1)
