"""The rule for the bodies of all APIs: a hint is accepted, and the rest is done or refused by name.

A class declares the fields that are done, and lists its hints. Anything else is refused.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError, from_json

from otro_client.requests.errors import unsupported
from otro_client.requests.generation import Generation
from otro_client.requests.lengths import HideLengths
from otro_protocol import wire
from otro_protocol.wire import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_NESTING = 64
MAX_MESSAGES = 4096
MAX_TOOLS = 512

Json = dict[str, Any]
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
# Where a cached prefix should end. The engine's cache needs no such marks.
CACHE_MARKS = frozenset({"cache_control", "prompt_cache_breakpoint"})
_NESTS = (dict, list)


def parse_json(data: bytes | str, what: str) -> Any:
    too_deep = ApiError(f"{what} is nested more than {MAX_NESTING} levels deep.")
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise ApiError(f"{what} is not valid JSON: {error}.", code="invalid_json") from None
    level = [value]
    for _ in range(MAX_NESTING):
        members = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, _NESTS))
        level = [member for group in members for member in group if isinstance(member, _NESTS)]
    if level:
        raise too_deep
    return value


def past_arguments(text: str) -> Json:
    """Of a call in the history. One that a model got wrong must not end the conversation."""
    try:
        arguments = parse_json(text, "A call")
    except ApiError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


class Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Parameters that can't change what is asked for. They never leave the gateway.
    hints: ClassVar[frozenset[str]] = CACHE_MARKS
    # Parameters that are not supported, with the value at which they ask for nothing.
    inert: ClassVar[dict[str, object]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if value is not None and name not in cls.hints and value != cls.inert.get(name)
        }


def hints(names: str) -> frozenset[str]:
    return CACHE_MARKS.union(names.split())


def by_type(
    kinds: Mapping[str, type[Object]], default: Callable[[Json], str] = lambda _: ""
) -> PlainValidator:
    """Chooses a union's member by `type`, and refuses any other type by its name."""

    def validate(value: Any) -> Object:
        if not isinstance(value, dict):
            raise ValueError("it must be an object")
        if not isinstance(kind := value.get("type") or default(value), str) or not kind:
            raise ValueError("it needs a 'type'")
        if kind not in kinds:
            raise refusal(f"the type '{kind[:64]}' (it may be {', '.join(kinds)})")
        return kinds[kind].model_validate(value | {"type": kind})

    return PlainValidator(validate)


def or_text(kind: str) -> BeforeValidator:
    """Lets a string stand for a list of one part of this type."""
    return BeforeValidator(lambda v: [{"type": kind, "text": v}] if isinstance(v, str) else v)


def refusal(what: str) -> PydanticCustomError:
    """For a validator that meets something which is valid, but not supported."""
    return PydanticCustomError("unsupported", "{what}", {"what": what})


def _fit_the_wire(stops: Any) -> Any:
    stops = [stops] if isinstance(stops, str) else stops
    sizes = [len(s.encode()) for s in stops if isinstance(s, str)] if type(stops) is list else []
    if not all(0 < size <= wire.MAX_STOP_BYTES for size in sizes):
        raise ValueError(f"a stop string has 1 to {wire.MAX_STOP_BYTES} bytes")
    return stops


Stops = Annotated[list[str], Field(max_length=wire.MAX_STOPS), BeforeValidator(_fit_the_wire)]


class Body(Object):
    model: str = ""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        data = parse_json(body.removeprefix(b"\xef\xbb\xbf"), "The request body")
        if not isinstance(data, dict):
            raise ApiError("The request body must be a JSON object.", code="invalid_json")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise cls.explain(error.errors(include_input=False, include_url=False)[0]) from None

    @classmethod
    def explain(cls, error: ErrorDetails) -> ApiError:
        steps = (f"[{s}]" if isinstance(s, int) else f".{s[:64]}" for s in error["loc"])
        param = "".join(steps).lstrip(".")
        if error["type"] == "extra_forbidden":
            return unsupported(param, f"The parameter '{param}' is not supported.")
        if error["type"] == "unsupported":
            return ApiError(f"Not supported in '{param}': {error['msg']}.", param=param)
        if error["type"] == "missing":
            message = f"The parameter '{param}' is required."
            return ApiError(message, code="missing_required_parameter", param=param)
        reason = error["msg"].removeprefix("Value error, ")
        return ApiError(f"Invalid value for '{param}': {reason}.", param=param)


class Asking(Body, wire.Sampling):
    """What every request for an answer may have, whether or not its API's maker knows of it."""

    stream: bool = False
    unsafe_structured_output: bool = False
    hide_lengths: HideLengths | None = None
    prompt_cache_key: str | None = None

    def generation(self, **own: Any) -> Generation:
        """`own` are the fields that each API spells in its own way."""
        return Generation(
            sampling=self.model_dump(include={*wire.Sampling.model_fields}, exclude_unset=True),
            cache_key=self.prompt_cache_key,
            hide_lengths=self.hide_lengths,
            unsafe_structured_output=self.unsafe_structured_output,
            **own,
        )
