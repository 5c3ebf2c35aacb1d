"""The bodies of OpenAI's requests. Whatever is not declared here is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails, from_json

from otro_client.requests.lengths import HideLengths
from otro_protocol import wire
from otro_protocol.wire import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_NESTING = 64
MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_ANSWERS = 128

TokenId = Annotated[int, Field(ge=0, lt=2**32)]


def parse_json(data: bytes | str, what: str, param: str | None = None) -> Any:
    too_deep = ApiError(f"{what} is nested more than {MAX_NESTING} levels deep.", param=param)
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        message = f"{what} is not valid JSON: {error}."
        raise ApiError(message, code="invalid_json", param=param) from None
    level = [value]
    for _ in range(MAX_NESTING):
        members = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, _NESTS))
        level = [member for group in members for member in group if isinstance(member, _NESTS)]
    if level:
        raise too_deep
    return value


_NESTS = (dict, list)


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Parameters that are not supported, with the value at which they ask for nothing.
    inert: ClassVar[dict[str, object]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None and v != cls.inert.get(k)}


class TextPart(_Object):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type") == "refusal":
            return {"type": "text", "text": part.get("refusal")}
        if isinstance(part, dict) and part.get("type") != "text":
            raise ValueError("only content parts of type 'text' are supported")
        return part


class FunctionCall(_Object):
    name: str
    arguments: str
    parsed_arguments: Any = None  # The SDK's copy of `arguments`, in a message that is sent back.


class ToolCall(_Object):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int | None = None


class Message(_Object):
    inert = {"annotations": []}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    parsed: Any = None  # The SDK's copy of `content`, in a message that is sent back.

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        return self


class Function(_Object):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Object):
    type: Literal["function"]
    function: Function


class JsonSchema(_Object):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the field json_schema go together")
        return self


class StreamOptions(_Object):
    inert = {"include_obfuscation": False}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Parameters(_Object, wire.Sampling):
    """What chats and completions share."""

    model: str = ""
    n: int = Field(1, ge=1, le=wire.MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    stop: list[str] = Field([], max_length=wire.MAX_STOPS)
    logit_bias: dict[str, Annotated[float, Field(ge=-wire.MAX_BIAS, le=wire.MAX_BIAS)]] = Field(
        {}, max_length=wire.MAX_BIASES
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    unsafe_structured_output: bool = False
    hide_lengths: HideLengths | None = None
    prompt_cache_key: str | None = None
    # Labels for the caller's own records. They never leave the gateway.
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, str] | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        data = parse_json(body.removeprefix(b"\xef\xbb\xbf"), "The request body")
        if not isinstance(data, dict):
            raise ApiError("The request body must be a JSON object.", code="invalid_json")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _explain(error.errors(include_input=False, include_url=False)[0]) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("stop")
    @classmethod
    def _fit_the_wire(cls, stops: list[str]) -> list[str]:
        if not all(0 < len(stop.encode()) <= wire.MAX_STOP_BYTES for stop in stops):
            raise ValueError(f"a stop string has 1 to {wire.MAX_STOP_BYTES} bytes")
        return stops

    @field_validator("logit_bias")
    @classmethod
    def _keys_are_ids(cls, biases: dict[str, float]) -> dict[str, float]:
        if not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in biases):
            raise ValueError("its keys must be token ids")
        return biases


class ChatParameters(Parameters):
    inert = {"store": False, "service_tier": "auto", "modalities": ["text"]}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=wire.MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False


class CompletionParameters(Parameters):
    inert = {"best_of": 1, "suffix": ""}

    prompt: (
        Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Annotated[list[TokenId], Field(fail_fast=True)]], Field(fail_fast=True)]
    )
    max_tokens: int | None = Field(16, ge=1, lt=2**31)
    logprobs: int | None = Field(None, ge=0, le=wire.MAX_TOP_LOGPROBS)
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if is_batch else [prompt]


def _explain(error: ErrorDetails) -> ApiError:
    path = error["loc"]
    if path[:1] == ("prompt",) and error["type"] != "missing":
        message = "'prompt' must be a string, a list of token ids, or a list of either."
        return ApiError(message, param="prompt")
    if path[:1] == ("tool_choice",):
        message = "'tool_choice' must be 'none', 'auto', 'required' or one named function."
        return ApiError(message, param="tool_choice")
    param = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:64]}" for s in path).lstrip(".")
    if error["type"] == "extra_forbidden":
        return unsupported(param, f"The parameter '{param}' is not supported.")
    if error["type"] == "missing":
        message = f"The parameter '{param}' is required."
        return ApiError(message, code="missing_required_parameter", param=param)
    reason = error["msg"].removeprefix("Value error, ")
    return ApiError(f"Invalid value for '{param}': {reason}.", param=param)


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(message, code="unsupported_parameter", param=param)
