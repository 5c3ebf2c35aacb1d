"""One schema for forced calls, for the engine's own grammar, which shows the host the answer."""

from typing import Any

from otro_client.conversation import Conversation


def calls_schema(conversation: Conversation) -> dict[str, Any]:
    definitions, calls = {}, []
    for number, tool in enumerate(conversation.callable_tools):
        no_arguments = {"type": "object", "properties": {}, "additionalProperties": False}
        name = f"tool{number}"
        definitions[name] = _rebased(tool.parameters or no_arguments, name)
        properties = {
            "name": {"type": "string", "enum": [tool.name]},
            "arguments": {"$ref": f"#/$defs/{name}"},
        }
        calls.append({**no_arguments, "properties": properties, "required": [*properties]})
    schema: dict[str, Any] = {"anyOf": calls}
    if conversation.parallel_calls:
        schema = {"type": "array", "minItems": 1, "items": schema}
    return {**schema, "$defs": definitions}


def _rebased(schema: Any, name: str) -> Any:
    """The schema with its local references pointing into `#/$defs/name`."""
    if isinstance(schema, list):
        return [_rebased(item, name) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebased(value, name) for key, value in schema.items()}
    if isinstance(reference := moved.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/{name}{reference[1:]}"
    return moved
