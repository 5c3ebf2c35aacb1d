"""A chat template knows only functions, so each kind of tool is shown to the model as one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from otro_client.apis.bodies import MAX_TOOLS
from otro_client.apis.responses.parameters import (
    AnyTool,
    CustomTool,
    FunctionTool,
    Namespace,
    ToolSearch,
)
from otro_client.conversation import Tool
from otro_protocol.wire import ApiError

# The one argument of a custom tool.
INPUT = "input"


@dataclass(frozen=True, repr=False)
class Offered:
    tool: FunctionTool | CustomTool
    namespace: str = ""
    preface: str = ""

    def as_function(self) -> Tool:
        tool, name = self.tool, flat_name(self.namespace, self.tool.name)
        description = "\n".join(filter(None, [self.preface, tool.description])) or tool.description
        if isinstance(tool, FunctionTool):
            return Tool(name, description, tool.parameters, tool.strict)
        about = "The tool's whole input, as plain text."
        if tool.format.type == "grammar":
            about += f" It follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
        properties = {INPUT: {"type": "string", "description": about}}
        schema = {"type": "object", "properties": properties, "required": [INPUT]}
        return Tool(name, description, schema | {"additionalProperties": False})


def flat_name(namespace: str, name: str) -> str:
    return name if namespace in ("", "functions") else f"{namespace}__{name}"


def by_flat_name(tools: Iterable[AnyTool]) -> dict[str, Offered]:
    """A tool that is defined again replaces the earlier one."""
    table: dict[str, Offered] = {}
    for offered in _members(tools):
        name = flat_name(offered.namespace, offered.tool.name)
        if table.get(name, offered).tool.name != offered.tool.name:
            raise ApiError(f"Two tools would both be called '{name[:200]}'.", param="tools")
        table[name] = offered
        if len(table) > MAX_TOOLS:
            raise ApiError(f"A request may have {MAX_TOOLS} tools in all.", param="tools")
    return table


def _members(tools: Iterable[AnyTool]) -> Iterator[Offered]:
    for tool in tools:
        if isinstance(tool, Namespace):
            for number, member in enumerate(tool.tools):
                yield Offered(member, tool.name, "" if number else tool.description)
        elif isinstance(tool, ToolSearch) and tool.execution == "server":
            continue  # It could find only tools that the model is shown anyway.
        elif isinstance(tool, FunctionTool | CustomTool):
            yield Offered(tool)
