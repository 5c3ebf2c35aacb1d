"""Failed handshakes, so that many requests to one guest don't each wait for a quote of their own.

Only failures are kept here, so a stale entry can delay a request but never let one through.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from otro_attestation.errors import NotApprovedError
from otro_base.errors import AttestationError, RefusedError
from otro_base.reasons import Reason

# What a guest runs can't change while it keeps its TLS key.
NOT_APPROVED_SECONDS = 3600.0
# The operator can cure other refusals, such as that of expired collateral.
REFUSED_SECONDS = 5.0
_MAX_KEYS = 256


@dataclass(frozen=True)
class _Failure:
    error: AttestationError
    inputs: object
    until: float


class Failures:
    def __init__(self) -> None:
        self._by_key: dict[bytes, _Failure] = {}

    @contextmanager
    def sharing(self, tls_key: bytes, inputs: object, asked_at: float) -> Iterator[None]:
        """Raises the last failure in place of the block, if it held at the time `asked_at`.

        `inputs` are the tenant's side of the step, so that an approval counts at once.
        """
        failure = self._by_key.get(tls_key)
        if failure and failure.inputs == inputs and asked_at < failure.until:
            raise failure.error.with_traceback(None)
        try:
            yield
        except AttestationError as error:
            self._note(tls_key, inputs, error)
            raise

    def _note(self, tls_key: bytes, inputs: object, error: AttestationError) -> None:
        # Anything but a verdict on evidence holds just for those who were waiting for it.
        seconds = 0.0
        if isinstance(error, NotApprovedError):
            seconds = NOT_APPROVED_SECONDS
        elif isinstance(error, RefusedError) and error.reason is not Reason.NOT_ADMITTED:
            seconds = REFUSED_SECONDS
        self._by_key.pop(tls_key, None)
        self._by_key[tls_key] = _Failure(error, inputs, monotonic() + seconds)
        if len(self._by_key) > _MAX_KEYS:
            del self._by_key[next(iter(self._by_key))]
