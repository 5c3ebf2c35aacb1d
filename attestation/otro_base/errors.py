"""The root of all of OTRO's errors, and the kinds that tell a person what to do next."""

from collections.abc import Iterator
from contextlib import contextmanager

from otro_base.reasons import Reason

try:
    from otro.errors import OtroError
except ModuleNotFoundError:
    # The tokenizer imports none of our packages, so it has to own the root. A tenant's client and
    # a host's keeper are installed without it.
    class OtroError(Exception):  # type: ignore[no-redef]
        """The base of all of OTRO's errors."""


__all__ = [
    "AdvisedError",
    "AttestationError",
    "OtroError",
    "RefusedError",
    "ToolError",
    "UnavailableError",
    "UsageError",
    "refusing",
]

_MAX_DETAIL = 600


class AdvisedError(OtroError):
    """What went wrong, and what to do about it."""

    def __init__(self, detail: str, remedy: str) -> None:
        # A detail may quote hostile evidence, and ends up on a terminal.
        self.detail = "".join(c if c.isprintable() else " " for c in detail[:_MAX_DETAIL])
        self.remedy = remedy
        super().__init__(self.detail)


class ToolError(AdvisedError):
    """An outside program or store has failed, such as Docker, libvirt, Ansible or SQLite."""


class AttestationError(AdvisedError):
    """Evidence was refused, could not be had, or was asked for wrongly."""


class RefusedError(AttestationError):
    """The evidence does not prove what the policy asks for."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail, reason.remedy)
        self.reason = reason


class UnavailableError(AttestationError):
    """A device or service did not deliver, so there is nothing to judge."""


class UsageError(AttestationError):
    """A file or argument of the caller's own is wrong."""


@contextmanager
def refusing(reason: Reason, what: str) -> Iterator[None]:
    """Turns whatever a library raises on hostile input into a named refusal.

    X.509, OCSP and XML parsers decode lazily and have no common base exception.
    """
    try:
        yield
    except AdvisedError:
        raise
    except Exception as error:
        raise RefusedError(reason, f"{what}: {str(error) or type(error).__name__}") from error
