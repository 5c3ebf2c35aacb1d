"""The tenant's choice of how coarsely the host sees token counts."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from otro_base.errors import UsageError
from otro_protocol import wire

STEP = 64
# With it, a bucket of bytes is about as coarse as the bucket of tokens.
_BYTES_PER_TOKEN = 4

_Step = Annotated[int, Field(ge=wire.MIN_BUCKET_TOKENS, le=wire.MAX_BUCKET_TOKENS, strict=True)]
_FORMS = (
    f"Each of 'prompt' and 'answer' is a step of {wire.MIN_BUCKET_TOKENS} tokens or more, or "
    "'doubling'. The answer may also be 'fixed', and the prompt 'exact'."
)


class HiddenLengths(BaseModel):
    """A count is rounded up to a multiple of a step, to 64 times a power of 2, or to its limit."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    prompt: _Step | Literal["doubling", "exact"] = STEP
    answer: _Step | Literal["doubling", "fixed"] = STEP

    @classmethod
    def parse(cls, text: str) -> Self:
        """From a command line, such as `prompt=256,answer=fixed`."""
        pairs = (part.partition("=")[::2] for part in text.replace(" ", "").split(",") if part)
        try:
            return cls.model_validate({k: int(v) if v.isdecimal() else v for k, v in pairs})
        except ValidationError:
            raise UsageError(f"'{text}' names no buckets for lengths", _FORMS) from None

    @property
    def prompt_buckets(self) -> wire.Buckets | None:
        return None if self.prompt == "exact" else _buckets(self.prompt)

    @property
    def answer_buckets(self) -> wire.Buckets:
        return _buckets(wire.MAX_BUCKET_TOKENS if self.answer == "fixed" else self.answer)

    def prompt_size(self, length: int) -> int:
        """The host sees a prompt's size as well, which must not undo the coarser count."""
        if buckets := self.prompt_buckets:
            edges = buckets.edges(wire.MAX_PROMPT_BYTES // _BYTES_PER_TOKEN)
            length = next(size for edge in edges if (size := edge * _BYTES_PER_TOKEN) >= length)
        return wire.bucket(length)


def _buckets(choice: int | Literal["doubling"]) -> wire.Buckets:
    doubling = choice == "doubling"
    return wire.Buckets(step=choice if isinstance(choice, int) else STEP, doubling=doubling)


def _from_json(value: Any) -> Any:
    if value is False or isinstance(value, HiddenLengths):
        return value
    try:
        return HiddenLengths.model_validate({} if value is True else value)
    except ValidationError:
        raise ValueError(f"it is true, false or an object. {_FORMS.rstrip('.')}") from None


# The type of `hide_lengths` in the body of a request.
HideLengths = Annotated[HiddenLengths | Literal[False], BeforeValidator(_from_json)]
