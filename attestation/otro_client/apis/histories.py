"""What the Responses and the Messages API share in reading a history."""

import base64
from collections.abc import Iterable
from itertools import groupby

from otro_client.conversation import Turn

_PACKED = "otro1."


def joined(turns: Iterable[Turn]) -> tuple[Turn, ...]:
    """These APIs cut one speaker's turn into items, and many templates want roles to alternate."""
    result = []
    for role, group in groupby(turns, lambda turn: turn.role):
        row = list(group)
        if role in ("system", "tool"):
            result += row
            continue
        text = "\n".join(turn.text for turn in row if turn.text)
        reasoning = "\n".join(turn.reasoning for turn in row if turn.reasoning)
        calls = tuple(call for turn in row for call in turn.calls)
        result.append(Turn(role, text, reasoning=reasoning or None, calls=calls))
    return tuple(result)


def pack_reasoning(text: str) -> str:
    """For a field that clients send back unread. It is the tenant's own, so it is not encrypted."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Another provider's reasoning can't be read, and the model does without it."""
    try:
        if packed.startswith(_PACKED):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    except ValueError:
        pass
    return ""
