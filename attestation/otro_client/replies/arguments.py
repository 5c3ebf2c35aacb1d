"""Gives an argument that a model wrote as text the type that the tool's schema names."""

from typing import Any

from otro_client.conversation import Tool
from otro_client.grammars.errors import SchemaError
from otro_client.grammars.schemas import KINDS, Document, kind_of
from otro_client.replies.literals import whole_value


def typed(tool: Tool, key: str, text: str, is_raw: bool) -> Any:
    """Raw text has no quotes to say that it is a string, so it is one only if nothing else fits."""
    kinds = _kinds(tool, key)
    if kinds == {"string"} or ("string" in kinds and not is_raw):
        return text
    for value in whole_value(text):
        if not isinstance(value, str) and (kind_of(value) in kinds or "string" not in kinds):
            return int(value) if kind_of(value) == "integer" and "number" not in kinds else value
    return text


def _kinds(tool: Tool, key: str) -> frozenset[str]:
    document = Document(dict(tool.parameters or {}), recursion=2)
    kinds: frozenset[str] = frozenset()
    try:
        for case in document.cases([document.root]):
            parts = case.declared(key) or case.patterned[:1] or case.having("additionalProperties")
            if parts or not case.all("properties"):
                kinds = kinds.union(*(each.kinds for each in document.cases(parts)))
    except SchemaError:
        return KINDS
    return kinds or frozenset(["string"])
