"""What a verification raises."""

from otro_base.errors import AttestationError, RefusedError, UnavailableError, UsageError, refusing
from otro_base.reasons import Reason

__all__ = [
    "AttestationError",
    "NotApprovedError",
    "Reason",
    "RefusedError",
    "UnavailableError",
    "UsageError",
    "refusing",
]


class NotApprovedError(RefusedError):
    """The guest is genuine, but runs a release or model that the tenant has yet to approve."""

    def __init__(self, reason: Reason, detail: str, difference: list[str], command: str) -> None:
        super().__init__(reason, detail)
        self.remedy = "\n".join(
            [
                "No prompt was sent. The guest runs what you have not approved:",
                *(f"  {line}" for line in difference),
                "Whoever chooses the code or the model can read your prompts. Once your own "
                "rebuild gives these values, approve them:",
                f"  {command}",
            ]
        )
