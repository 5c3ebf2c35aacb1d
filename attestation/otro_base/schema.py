"""The conventions that all of this package's files and messages share."""

import base64
import re
from typing import Annotated, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    ValidationError,
)

from otro_base.errors import RefusedError
from otro_base.reasons import Reason

MAX_DOCUMENT_BYTES = 2 << 20


def _from_base64(value: object) -> object:
    return base64.b64decode(value, validate=True) if isinstance(value, str) else value


def _from_hex(value: object) -> object:
    return bytes.fromhex(value) if isinstance(value, str) else value


def hex_digits(count: int, prefix: str = "") -> BeforeValidator:
    def normalise(value: object) -> str:
        digits = value.strip().lower().removeprefix(prefix) if isinstance(value, str) else ""
        if not re.fullmatch(f"[0-9a-f]{{{count}}}", digits):
            raise ValueError(f"expected {count} hexadecimal digits in quotes")
        return digits

    return BeforeValidator(normalise)


Base64 = Annotated[
    bytes,
    BeforeValidator(_from_base64),
    PlainSerializer(lambda data: base64.b64encode(data).decode(), when_used="json"),
]
Hex = Annotated[bytes, BeforeValidator(_from_hex), PlainSerializer(bytes.hex, when_used="json")]
Bytes32 = Annotated[Hex, Field(min_length=32, max_length=32)]
Sha384 = Annotated[Hex, Field(min_length=48, max_length=48)]
Signature64 = Annotated[Hex, Field(min_length=64, max_length=64)]
# These two are typed by people, and kept as lower-case hex without the prefix.
Sha256 = Annotated[str, hex_digits(64, "sha256:")]
PublicKey = Annotated[str, hex_digits(64, "ed25519:")]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+/:@-]{0,127}$")]


def describe(error: ValidationError) -> str:
    """The first few problems, each with the path of its field."""
    problems = []
    for problem in error.errors(include_input=False, include_url=False)[:3]:
        path = "".join(f"[{p + 1}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])
        unknown = problem["type"] == "extra_forbidden"
        message = "unknown key" if unknown else problem["msg"].removeprefix("Value error, ")
        problems.append(f"{path.removeprefix('.')}: {message}" if path else message)
    return "; ".join(problems)


class Document(BaseModel):
    """Immutable, with a closed schema: a field that this release can't judge is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls, data: bytes, malformed: Reason, limit: int = MAX_DOCUMENT_BYTES) -> Self:
        if len(data) > limit:
            raise RefusedError(malformed, f"the document is larger than {limit} bytes")
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise RefusedError(malformed, describe(error)) from error

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"
