"""The bodies of the Responses API."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import ErrorDetails

from otro_client.apis.bodies import (
    MAX_TOOLS,
    Asking,
    Json,
    Object,
    TokenCount,
    by_type,
    hints,
    or_text,
    refusal,
)
from otro_client.apis.parameters import OPENAI_HINTS, RefusalPart
from otro_protocol import wire
from otro_protocol.wire import ApiError

# A message, its reasoning and each of its calls are items of their own.
MAX_ITEMS = 16384


class _ClientTool(Object):
    # Every tool is shown to the model from the start.
    hints = hints("defer_loading output_schema")
    inert = {"allowed_callers": ["direct"]}

    type: str
    name: str = Field(min_length=1)
    description: str | None = None


class FunctionTool(_ClientTool):
    parameters: Json | None = None
    strict: bool | None = None


class InputFormat(Object):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class CustomTool(_ClientTool):
    """Its input is free text."""

    format: InputFormat = InputFormat(type="text")


class ToolSearch(FunctionTool):
    name: str = "tool_search"
    execution: Literal["client", "server"] = "server"


_CALLABLE: dict[str, type[Object]] = {"function": FunctionTool, "custom": CustomTool}


class Namespace(Object):
    type: str
    name: str = Field(max_length=256)  # It is repeated in the name of each tool.
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, by_type(_CALLABLE)]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


class UnaskedSearch(Object):
    """Codex offers a web search to every server, in this form. The model is not told of it."""

    hints = hints("filters search_content_types search_context_size user_location")

    type: str
    external_web_access: bool | None = None

    @model_validator(mode="after")
    def _is_codexs(self) -> Self:
        if self.external_web_access is None:
            raise refusal("the type 'web_search', since a guest has no network")
        return self


AnyTool = Annotated[
    FunctionTool | CustomTool | Namespace | UnaskedSearch,
    by_type(
        _CALLABLE | {"namespace": Namespace, "tool_search": ToolSearch, "web_search": UnaskedSearch}
    ),
]
Tools = Annotated[list[AnyTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class Text(Object):
    hints = hints("annotations logprobs parsed")

    type: str
    text: str


_TEXTS = ("input_text", "output_text", "text", "summary_text", "reasoning_text")
Content = Annotated[
    list[
        Annotated[
            Text | RefusalPart, by_type({**dict.fromkeys(_TEXTS, Text), "refusal": RefusalPart})
        ]
    ],
    Field(fail_fast=True),
    or_text("input_text"),
]


class _Item(Object):
    hints = hints("id status phase created_by parsed_arguments")
    inert = {"caller": {"type": "direct"}, "async": False}

    type: str


class Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(_Item):
    summary: Content = []
    content: Content = []
    encrypted_content: str = ""


class _Call(_Item):
    call_id: str
    name: str
    namespace: str = ""


class FunctionCall(_Call):
    arguments: str


class CustomCall(_Call):
    input: str


class SearchCall(_Call):
    name: str = "tool_search"
    execution: Literal["client"] = "client"
    arguments: Json = {}


class CallOutput(_Item):
    hints = _Item.hints | hints("name namespace")

    call_id: str
    output: Content


class SearchOutput(_Item):
    call_id: str
    execution: Literal["client"] = "client"
    tools: Tools


class AdditionalTools(_Item):
    role: Literal["developer"] = "developer"
    tools: Tools


class Reference(Object):
    type: str
    id: str


Item = Annotated[
    Message
    | Reasoning
    | FunctionCall
    | CustomCall
    | SearchCall
    | CallOutput
    | SearchOutput
    | AdditionalTools
    | Reference,
    by_type(
        {
            "message": Message,
            "reasoning": Reasoning,
            "function_call": FunctionCall,
            "function_call_output": CallOutput,
            "custom_tool_call": CustomCall,
            "custom_tool_call_output": CallOutput,
            "tool_search_call": SearchCall,
            "tool_search_output": SearchOutput,
            "additional_tools": AdditionalTools,
            "item_reference": Reference,
        },
        lambda item: "item_reference" if item.keys() <= {"id", "type"} else "message",
    ),
]


class NamedChoice(Object):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class AllowedChoice(Object):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice] = Field(max_length=MAX_TOOLS, fail_fast=True)


class Format(Object):
    hints = hints("description")

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    strict: bool | None = None
    schema_: Json | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ValueError("the type 'json_schema' and the field schema go together")
        return self


class TextSettings(Object):
    hints = hints("verbosity")

    format: Format = Format.model_validate({"type": "text"})


class ReasoningSettings(Object):
    hints = hints("context mode generate_summary")

    effort: str | None = None
    summary: str | None = None


def _or_message(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponseParameters(Asking):
    # A prompt that is too long is refused whatever `truncation` says, and `max_tool_calls` counts
    # only calls of the server's own tools.
    hints = (OPENAI_HINTS - {"metadata"}) | hints(
        "client_metadata stream_options truncation max_tool_calls storage_routing"
    )
    inert = {"background": False, "context_management": []}

    input: Annotated[
        list[Item], Field(max_length=MAX_ITEMS, fail_fast=True), BeforeValidator(_or_message)
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    include: list[str] = Field([], fail_fast=True)
    metadata: Json = {}
    max_output_tokens: TokenCount | None = None
    top_logprobs: int = Field(0, ge=0, le=wire.MAX_TOP_LOGPROBS)
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    chat_template_kwargs: Json = {}

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    @classmethod
    def explain(cls, error: ErrorDetails) -> ApiError:
        if error["loc"][:1] != ("tool_choice",):
            return super().explain(error)
        message = "'tool_choice' must be 'none', 'auto', 'required', your tool or allowed_tools."
        return ApiError(message, param="tool_choice")
