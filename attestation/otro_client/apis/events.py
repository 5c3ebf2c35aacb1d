"""Server-sent events."""

import json

from otro_client.apis.bodies import Json


def event(data: Json) -> bytes:
    # ASCII only: some clients end a line at U+2028 and its like.
    return b"data: " + json.dumps(data, separators=(",", ":")).encode() + b"\n\n"


def named_event(data: Json) -> bytes:
    return f"event: {data['type']}\n".encode() + event(data)
