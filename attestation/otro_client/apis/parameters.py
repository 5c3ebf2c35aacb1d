"""The bodies of OpenAI's chats and completions."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import ErrorDetails

from otro_client.apis.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Asking,
    Json,
    Object,
    Stops,
    TokenCount,
    by_type,
    hints,
    or_text,
)
from otro_protocol import wire
from otro_protocol.wire import ApiError

MAX_ANSWERS = 128
# Of all of OpenAI's routes: labels for the caller's records, and wishes about price and speed.
OPENAI_HINTS = hints(
    "user safety_identifier metadata service_tier prompt_cache_retention prompt_cache_options"
)

TokenId = Annotated[int, Field(ge=0, lt=2**32)]


def as_batch(given: Any) -> Any:
    """A text or a list of ids stands for a batch of one."""
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    return given if is_batch else [given]


class TextPart(Object):
    type: str
    text: str


class RefusalPart(Object):
    type: str
    text: str = Field(alias="refusal")


Part = Annotated[TextPart | RefusalPart, by_type({"text": TextPart, "refusal": RefusalPart})]


class FunctionCall(Object):
    hints = hints("parsed_arguments")  # The SDK's copy of `arguments`.

    name: str
    arguments: str


class ToolCall(Object):
    hints = hints("index provider_specific_fields")

    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Object):
    # What SDKs add to a message that they have received.
    hints = hints("annotations parsed provider_specific_fields")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], Field(fail_fast=True), or_text("text")] = []
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        return self


class Function(Object):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionTool(Object):
    type: str
    function: Function


Tool = Annotated[FunctionTool, by_type({"function": FunctionTool})]


class AllowedTools(Object):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedChoice(Object):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class JsonSchema(Object):
    hints = hints("name description strict")

    schema_: Json = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the field json_schema go together")
        return self


class StreamOptions(Object):
    hints = hints("include_obfuscation")

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Parameters(Asking):
    """What chats and completions share."""

    hints = OPENAI_HINTS

    n: int = Field(1, ge=1, le=wire.MAX_CHOICES)
    max_tokens: TokenCount | None = None
    min_tokens: int = Field(0, ge=0, lt=2**31)
    stop: Stops = []
    logit_bias: dict[str, Annotated[float, Field(ge=-wire.MAX_BIAS, le=wire.MAX_BIAS)]] = Field(
        {}, max_length=wire.MAX_BIASES
    )
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    @field_validator("logit_bias")
    @classmethod
    def _keys_are_ids(cls, biases: dict[str, float]) -> dict[str, float]:
        if not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in biases):
            raise ValueError("its keys must be token ids")
        return biases


class ChatParameters(Parameters):
    hints = OPENAI_HINTS | hints("verbosity prediction")
    inert = {"store": False, "modalities": ["text"]}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=wire.MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    # vLLM wants it to be false beside `continue_final_message`, so its clients send both.
    add_generation_prompt: bool | None = None

    @classmethod
    def explain(cls, error: ErrorDetails) -> ApiError:
        if error["loc"][:1] != ("tool_choice",):
            return super().explain(error)
        message = "'tool_choice' must be 'none', 'auto', 'required', a function or allowed_tools."
        return ApiError(message, param="tool_choice")


class CompletionParameters(Parameters):
    inert = {"best_of": 1, "suffix": ""}

    prompt: (
        Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Annotated[list[TokenId], Field(fail_fast=True)]], Field(fail_fast=True)]
    )
    max_tokens: int | None = Field(16, ge=0, lt=2**31)
    logprobs: int | None = Field(None, ge=0, le=wire.MAX_TOP_LOGPROBS)
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        return as_batch(prompt)

    @classmethod
    def explain(cls, error: ErrorDetails) -> ApiError:
        if error["loc"][:1] != ("prompt",) or error["type"] == "missing":
            return super().explain(error)
        message = "'prompt' must be a string, a list of token ids, or a list of either."
        return ApiError(message, param="prompt")
