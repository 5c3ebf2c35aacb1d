"""A model's own description of its replies: the `response_template` of transformers, version 1."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property, reduce
from typing import Any, Literal, Self

import regex
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from otro_base.schema import describe
from otro_client.replies.literals import Scanner, whole_value
from otro_protocol.wire import ApiError

# For one search with a pattern of the model's.
SECONDS = 2.0

_PLACEHOLDER = regex.compile(r"\{(\w+(?:\.\w+)*)\}")
Literals = str | list[str] | None
Syntax = Literal[
    "text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list"
]


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Region(_Closed):
    """Without an opening, it gets the text that is in no other."""

    open: Literals = None
    open_pattern: str | None = None
    close: Literals = None
    close_pattern: str | None = None
    content: Syntax = "text"
    content_args: dict[str, Any] = {}
    repeats: bool = False
    join: str | None = None
    optional: bool = True
    transform: Any = None
    transform_each: bool = False

    @cached_property
    def opening(self) -> regex.Pattern[str] | None:
        return _either(self.open, self.open_pattern)

    @cached_property
    def closing(self) -> regex.Pattern[str] | None:
        return _either(self.close, self.close_pattern)

    def values(self, text: str, captures: Mapping[str, Any]) -> list[Any]:
        """Raises ValueError, LookupError or TypeError for text that doesn't fit."""
        value = _read(text, self.content, self.content_args)
        if self.transform_each:
            value = [_filled(self.transform, {**captures, **item}) for item in value]
        elif self.transform is not None:
            value = _filled(self.transform, {**captures, "content": value})
        return value if isinstance(value, list) else [value]


class ResponseTemplate(_Closed):
    version: Literal[1] = 1
    defaults: dict[str, Any] = {}
    fields: dict[str, Region]
    start_anchor: Literals = None
    start_anchor_pattern: str | None = None

    @classmethod
    def load(cls, spec: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(spec)
        except ValidationError as error:
            message = f"The model's response_template can't be read ({describe(error)})."
            raise ApiError(message, code="template_error", param="messages") from None

    @model_validator(mode="after")
    def _patterns_compile(self) -> Self:
        try:
            patterns = [(region.opening, region.closing) for region in self.fields.values()]
            if not self._anchor or sum(opening is None for opening, _ in patterns) > 1:
                raise ValueError(
                    "it needs a start anchor, and at most one field without an opening"
                )
        except regex.error as error:
            raise ValueError(str(error)) from None
        return self

    @cached_property
    def _anchor(self) -> regex.Pattern[str] | None:
        return _either(self.start_anchor, self.start_anchor_pattern)

    def begun(self, prompt: str) -> str:
        """The part of the reply that the prompt has already written."""
        assert self._anchor
        ends = [anchor.end() for anchor in self._anchor.finditer(prompt, timeout=SECONDS)]
        return prompt[ends[-1] :] if ends else ""


def _either(literals: Literals, pattern: str | None) -> regex.Pattern[str] | None:
    if literals:
        texts = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
        pattern = "|".join(map(regex.escape, texts))
    return None if pattern is None else regex.compile(pattern, regex.DOTALL)


def _read(text: str, syntax: str, options: Mapping[str, Any]) -> Any:
    stripped = text.strip() if options.get("strip", True) else text
    match syntax:
        case "text":
            return stripped
        case "int" | "float":
            return (int if syntax == "int" else float)(stripped)
        case "bool":
            return stripped.lower() in ("true", "1")
        case "json":
            for opening, closing in options.get("string_delims", ()):
                string = f"(?s){regex.escape(opening)}(.*?){regex.escape(closing)}"
                text = regex.sub(string, lambda found: json.dumps(found[1]), text)
            return (whole_value(text) or ([stripped] if options.get("allow_non_json") else []))[0]
        case "python-call-list":
            (scanner := Scanner(text)).expect("[")
            return scanner.items("]", lambda: _python_call(scanner))
    merged: dict[str, list[Any]] = {}
    for key, raw, reader in (_tags if syntax == "xml-inline" else _lines)(text, options):
        value = _read(raw, reader.get("name", "text"), reader.get("args", {})) if reader else raw
        merged.setdefault(key, []).append(value)
    keeps_all = options.get("merge_duplicates")
    return {key: all_ if keeps_all and len(all_) > 1 else all_[-1] for key, all_ in merged.items()}


def _python_call(scanner: Scanner) -> dict[str, Any]:
    name = scanner.word()
    scanner.expect("(")
    return {"name": name, "arguments": scanner.keywords()}


def _tags(text: str, options: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    chooser = options.get("value_parser_by") or {"group": None, "parsers": {}}
    for tag in regex.finditer(options["tag_pattern"], text, regex.DOTALL, timeout=SECONDS):
        groups = tag.groupdict()
        reader = chooser["parsers"].get(groups.get(chooser["group"]), options.get("value_parser"))
        yield groups["key"], groups.get("value") or "", reader


def _lines(text: str, options: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for line in text.split(options.get("line_sep", "\n")):
        key, separator, value = line.partition(options.get("kv_sep", ":"))
        if separator:
            yield (
                _read(key, "text", options),
                _read(value, "text", options),
                options.get("value_parser"),
            )


def _filled(shape: Any, scope: Mapping[str, Any]) -> Any:
    if isinstance(shape, dict):
        return {key: _filled(item, scope) for key, item in shape.items()}
    if isinstance(shape, list):
        return [_filled(item, scope) for item in shape]
    if isinstance(shape, str) and (placeholder := _PLACEHOLDER.fullmatch(shape)):
        return reduce(lambda value, key: value[key], placeholder[1].split("."), scope)
    return shape
