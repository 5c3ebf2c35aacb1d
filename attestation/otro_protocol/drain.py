"""The operator's signed order that takes one boot of a guest out of service, or puts it back."""

import time
from typing import Annotated, Literal, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import Field, StrictBool, StrictInt

from otro_base import keys
from otro_base.schema import Document, Signature64

__all__ = ["DrainOrder"]


class DrainOrder(Document):
    version: Literal[1] = 1
    draining: StrictBool
    # Rises with each order, so that an earlier one can't be replayed.
    serial: Annotated[StrictInt, Field(ge=1, lt=2**63)]
    signature: Signature64

    @classmethod
    def sign(cls, boot: str, draining: bool, key: Ed25519PrivateKey) -> Self:
        serial = time.time_ns()
        signature = key.sign(_message(boot, draining, serial))
        return cls(draining=draining, serial=serial, signature=signature)

    def is_for(self, boot: str, operator_key: bytes) -> bool:
        return keys.signed(operator_key, self.signature, _message(boot, self.draining, self.serial))


def _message(boot: str, draining: bool, serial: int) -> bytes:
    return f"OTRO drain v1\0{boot} {int(draining)} {serial}".encode()
