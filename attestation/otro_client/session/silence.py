"""How long a guest may send nothing before the client gives up on it."""

from collections.abc import Collection
from dataclasses import dataclass

from otro_protocol.features import Feature

# Six heartbeats. It is also the limit for whatever needs no work of the engine.
SILENCE_SECONDS = 30.0
# Without a heartbeat, a dead guest looks like a long queue or a preempted answer.
UNHEARD_QUEUE_SECONDS = 1800.0
UNHEARD_PAUSE_SECONDS = 300.0
# A request that has left this process may still be on its way, through a slow link.
_UPLOAD_BYTES_A_SECOND = 64 << 10


@dataclass(frozen=True)
class Patience:
    """In seconds of silence: before the response's status, and after it."""

    before: float
    after: float


def for_lookup() -> Patience:
    return Patience(SILENCE_SECONDS, SILENCE_SECONDS)


def for_answer(features: Collection[str], request_bytes: int) -> Patience:
    if Feature.HEARTBEAT not in features:
        return Patience(UNHEARD_QUEUE_SECONDS, UNHEARD_PAUSE_SECONDS)
    return Patience(SILENCE_SECONDS + request_bytes / _UPLOAD_BYTES_A_SECOND, SILENCE_SECONDS)
