"""The bodies of Anthropic's requests."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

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
    refusal,
)


class Text(Object):
    hints = hints("citations parsed_output")

    type: str
    text: str


class PlainSource(Object):
    hints = hints("media_type")

    type: str
    data: str


class Document(Object):
    inert = {"citations": {"enabled": False}}

    type: str
    source: Annotated[PlainSource, by_type({"text": PlainSource})]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class ToolReference(Object):
    """What a client's own search for tools returns."""

    type: str
    tool_name: str

    @property
    def text(self) -> str:
        return f"You can now call {self.tool_name}."


class Thinking(Object):
    type: str
    thinking: str = ""
    signature: str = ""


class RedactedThinking(Object):
    """Only its maker can read it."""

    hints = hints("data")

    type: str


class ToolUse(Object):
    inert = {"caller": {"type": "direct"}}

    type: str
    id: str
    name: str
    input: Json = {}


_READABLE: dict[str, type[Object]] = {"text": Text, "document": Document}
Result = Annotated[
    Text | Document | ToolReference, by_type(_READABLE | {"tool_reference": ToolReference})
]


class ToolResult(Object):
    inert = {"status": "completed"}

    type: str
    tool_use_id: str
    content: Annotated[list[Result], Field(fail_fast=True), or_text("text")] = []
    is_error: bool = False


class ClientTool(Object):
    # Every tool is shown to the model from the start, and each call streams in one piece.
    hints = hints("defer_loading eager_input_streaming")
    inert = {"allowed_callers": ["direct"]}

    type: str
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] = []
    strict: bool | None = None


Tool = Annotated[ClientTool, by_type({"custom": ClientTool}, lambda _: "custom")]


class NamedTool(Object):
    type: str
    name: str


class DefinedTool(Object):
    type: str
    definition: Tool


class ToolChange(Object):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[
        NamedTool | DefinedTool,
        by_type({"tool_reference": NamedTool, "tool_definition": DefinedTool}),
    ]


Block = Annotated[
    Text | Document | Thinking | RedactedThinking | ToolUse | ToolResult | ToolChange,
    by_type(
        _READABLE
        | {"thinking": Thinking, "redacted_thinking": RedactedThinking}
        | {"tool_use": ToolUse, "tool_result": ToolResult}
        | {"tool_addition": ToolChange, "tool_removal": ToolChange}
    ),
]


class Effort(Object):
    effort: str | None = None


class Message(Object):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), or_text("text")] = []
    # Of a system message.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effort = Effort()


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingSettings(Object):
    hints = hints("budget_tokens block_binding")

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str = "summarized"


class OutputFormat(Object):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputSettings(Effort):
    hints = hints("task_budget")

    format: OutputFormat | None = None


class ContextManagement(Object):
    edits: list[Json] = []

    @field_validator("edits")
    @classmethod
    def _only_save_space(cls, edits: list[Json]) -> list[Json]:
        for kind in (str(edit.get("type")) for edit in edits):
            if not kind.startswith(("clear_thinking_", "clear_tool_uses_")):
                raise refusal(f"the edit '{kind[:64]}'")
        return edits


class CountParameters(Asking):
    hints = hints("metadata service_tier speed diagnostics")
    inert = {"mcp_servers": []}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Annotated[
        list[Annotated[Text, by_type({"text": Text})]], Field(fail_fast=True), or_text("text")
    ] = []
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingSettings = ThinkingSettings(type="disabled")
    output_config: OutputSettings = OutputSettings()
    # The earlier place of `output_config.format`.
    output_format: OutputFormat | None = None
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: Json = {}
    max_tokens: TokenCount | None = None
    stop_sequences: Stops = []
    thread: Json | None = None

    @field_validator("thread")
    @classmethod
    def _keep_no_threads(cls, _: Json) -> None:
        raise refusal("a conversation that the server holds")


class MessageParameters(CountParameters):
    max_tokens: TokenCount
