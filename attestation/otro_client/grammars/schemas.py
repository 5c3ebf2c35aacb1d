"""Flattens a JSON schema into cases, each a list of plain schemas that a value must all satisfy."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import combinations, product
from typing import Any
from urllib.parse import unquote

from otro_client.grammars.errors import BeyondAutomataError, SchemaError, TooLargeError

MAX_STEPS = 50_000
MAX_REFERENCES = 64
KINDS = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])

_SCHEMA = (dict, bool)
_NUMBER = (int, float)
_KEYWORD_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["$ref", "pattern", "format"], (str,)),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "enum", "prefixItems", "required"], (list,)),
    **dict.fromkeys(["properties", "patternProperties"], (dict,)),
    **dict.fromkeys(["minimum", "maximum", "multipleOf"], _NUMBER),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], (*_NUMBER, bool)),
    **{end + of: _NUMBER for end in ("min", "max") for of in ("Length", "Items", "Properties")},
    "type": (str, list),
    "items": (*_SCHEMA, list),
}
# With the values at which they ask for nothing.
_NOT_REGULAR: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["if", "$dynamicRef", "$recursiveRef"], ()),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], (True, {})),
}


@dataclass(frozen=True, eq=False, repr=False)
class Part:
    schema: Any
    path: str
    # The references that were followed on the way here.
    through: tuple[str, ...] = ()

    def child(self, *steps: str | int) -> "Part":
        schema, path = self.schema, self.path
        for step in steps:
            schema = schema[step]
            path += "/" + str(step).replace("~", "~0").replace("/", "~1")
        return Part(schema, path, self.through)


@dataclass(frozen=True, repr=False)
class Case:
    parts: tuple[Part, ...]

    def all(self, keyword: str) -> list[Any]:
        return [part.schema[keyword] for part in self.parts if keyword in part.schema]

    def having(self, keyword: str) -> list[Part]:
        return [part.child(keyword) for part in self.parts if keyword in part.schema]

    def counts(self, of: str) -> tuple[int, int | None]:
        most = min(self.all("max" + of), default=None)
        return int(max([0, *self.all("min" + of)])), None if most is None else int(max(most, -1))

    @property
    def kinds(self) -> frozenset[str]:
        """`number` stands for those that are not whole."""
        kinds = KINDS
        for given in self.all("type"):
            names = {given} if isinstance(given, str) else set(given)
            kinds &= names | ({"integer"} if "number" in names else set())
        if (values := self.values) is not None:
            kinds &= {kind_of(value) for value in values}
        return kinds

    @property
    def values(self) -> list[Any] | None:
        """Those that are listed, if any are."""
        lists = [*self.all("enum"), *([value] for value in self.all("const"))]
        allowed = [{_canonical(value) for value in each} for each in lists[1:]]
        if not lists:
            return None
        return [value for value in lists[0] if all(_canonical(value) in each for each in allowed)]

    @property
    def required(self) -> list[str]:
        return [*dict.fromkeys(name for names in self.all("required") for name in names)]

    @property
    def patterned(self) -> list[Part]:
        return [each.child(p) for each in self.having("patternProperties") for p in each.schema]

    def declared(self, name: str) -> list[Part]:
        return [each.child(name) for each in self.having("properties") if name in each.schema]


class Document:
    """`recursion` is how often a reference may be followed inside itself."""

    def __init__(self, schema: Any, recursion: int) -> None:
        self.root = Part(schema, "#")
        self.was_cut = False
        self._recursion, self._steps = recursion, 0

    def cases(self, parts: list[Part]) -> list[Case]:
        cases: list[tuple[Part, ...]] = [()]
        for part in parts:
            cases = self._joined(cases, self._flattened(part), part)
        return [Case(case) for case in cases]

    def step(self, part: Part, count: int = 1) -> None:
        self._steps += count
        if self._steps > MAX_STEPS:
            raise TooLargeError(f"makes the schema longer than {MAX_STEPS:,} parts", part.path)

    def _flattened(self, part: Part) -> list[tuple[Part, ...]]:
        self.step(part)
        if isinstance(schema := part.schema, bool):
            return [()] if schema else []
        _check(part)
        if schema.get("not", False) is not False:
            if schema["not"] in (True, {}):
                return []
            raise BeyondAutomataError("uses 'not'", part.path)
        cases: list[tuple[Part, ...]] = [(part,)]
        if "$ref" in schema:
            cases = self._joined(cases, self._followed(part), part)
        for branch in _branches(part, "allOf"):
            cases = self._joined(cases, self._flattened(branch), part)
        for keyword in schema.keys() & {"anyOf", "oneOf"}:
            options = [self._flattened(branch) for branch in _branches(part, keyword)]
            if keyword == "oneOf":
                self._check_exclusive(part, [self._joined(cases, o, part) for o in options])
            cases = self._joined(cases, [case for option in options for case in option], part)
        return cases

    def _joined(
        self, cases: list[tuple[Part, ...]], others: list[tuple[Part, ...]], at: Part
    ) -> list[tuple[Part, ...]]:
        self.step(at, len(cases) * len(others) - 1)
        return [one + other for one, other in product(cases, others)]

    def _followed(self, part: Part) -> list[tuple[Part, ...]]:
        reference = unquote(part.schema["$ref"])
        if reference != "#" and not reference.startswith("#/"):
            raise BeyondAutomataError(
                "has a '$ref' that is no pointer such as #/$defs/a", part.path
            )
        if part.through.count(reference) >= self._recursion:
            self.was_cut = True
            return []
        if len(part.through) >= MAX_REFERENCES:
            raise TooLargeError(f"lies behind more than {MAX_REFERENCES} references", part.path)
        target = Part(self.root.schema, "#", (*part.through, reference))
        try:
            for step in reference.split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target.child(int(name) if isinstance(target.schema, list) else name)
                _check_base(target)
        except (LookupError, TypeError, ValueError):
            raise SchemaError("has a '$ref' that leads nowhere", part.path) from None
        return self._flattened(target)

    def _check_exclusive(self, part: Part, options: list[list[tuple[Part, ...]]]) -> None:
        """Then `oneOf` means what `anyOf` does."""
        marks = [[self._marks(Case(case)) for case in option] for option in options]
        for some, others in combinations(marks, 2):
            self.step(part, len(some) * len(others) // 8)
            for (kinds, tags), (other_kinds, other_tags) in product(some, others):
                apart = {name for name in tags if not tags[name] & other_tags.get(name, tags[name])}
                shared = kinds & other_kinds
                if shared and None not in apart and not (apart and shared == {"object"}):
                    raise BeyondAutomataError(
                        "has a 'oneOf' whose branches differ neither in type nor in the constant "
                        "of a required property. Use 'anyOf'",
                        part.path,
                    )

    def _marks(self, case: Case) -> tuple[frozenset[str], dict[str | None, set[str]]]:
        """Its kinds, and the values listed for itself (None) and for each required property."""
        listed: dict[str | None, list[Any] | None] = {None: case.values}
        for name in case.required:
            plain = [part for part in case.declared(name) if isinstance(part.schema, dict)]
            for part in plain:
                _check(part)
            listed[name] = Case(tuple(plain)).values
        return case.kinds, {k: {*map(_canonical, v)} for k, v in listed.items() if v is not None}


def kind_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    names: Mapping[type, str] = {
        bool: "boolean",
        int: "integer",
        float: "number",
        str: "string",
        list: "array",
        dict: "object",
    }
    return names.get(type(value), "null")


def decimal(number: float) -> Decimal:
    return Decimal(repr(number))


def _canonical(value: Any) -> str:
    """Equal for the values that JSON Schema calls equal, such as 1 and 1.0."""

    def number(text: str) -> float:
        return int(real) if (real := float(text)).is_integer() else real

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def _branches(part: Part, keyword: str) -> Iterator[Part]:
    return (part.child(keyword, number) for number in range(len(part.schema.get(keyword, ()))))


def _check(part: Part) -> None:
    if not isinstance(schema := part.schema, dict):
        raise SchemaError("is no schema", part.path)
    _check_base(part)
    for keyword, value in schema.items():
        if type(value) not in _KEYWORD_TYPES.get(keyword, (type(value),)):
            raise SchemaError(f"has an invalid '{keyword}'", part.path)
        if value not in _NOT_REGULAR.get(keyword, (value,)):
            raise BeyondAutomataError(f"uses '{keyword}'", part.path)
    kinds = schema.get("type", [])
    if not all(
        isinstance(k, str) and k in KINDS for k in (kinds if type(kinds) is list else [kinds])
    ):
        raise SchemaError("has an unknown 'type'", part.path)
    if not all(isinstance(name, str) for name in schema.get("required", ())):
        raise SchemaError("has an invalid 'required'", part.path)
    if schema.get("multipleOf", 1) <= 0:
        raise SchemaError("has an invalid 'multipleOf'", part.path)


def _check_base(part: Part) -> None:
    """Below another `$id`, a pointer would start from there."""
    has_id = isinstance(part.schema, dict) and isinstance(part.schema.get("$id"), str)
    if has_id and part.path != "#" and '"$ref"' in json.dumps(part.schema):
        raise BeyondAutomataError("has an '$id' of its own, and references beneath it", part.path)
