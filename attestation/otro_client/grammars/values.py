"""The spellings of a schema's values. Not every valid value has one, but each of them is valid."""

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from otro_client.grammars import string_formats
from otro_client.grammars.errors import (
    BeyondAutomataError,
    SchemaError,
    TooLargeError,
    too_many_states,
)
from otro_client.grammars.languages import (
    EMPTY,
    NOTHING,
    Language,
    choice,
    members,
    optional,
    repeat,
    sequence,
)
from otro_client.grammars.machines import MAX_STATES, both, determinised, without
from otro_client.grammars.notation import COMMA, SPACE, Notation
from otro_client.grammars.numbers import Bound, numerals
from otro_client.grammars.patterns import ANY, matching
from otro_client.grammars.schemas import KINDS, Case, Document, Part, decimal, kind_of

MAX_NESTING = 32
MAX_PREFIX_ITEMS = 256
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ARRAY = ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains")
_OBJECT = ("properties", "additionalProperties", "patternProperties", "propertyNames", "required")
_COUNTS = ("minProperties", "maxProperties", "minLength", "maxLength")
_DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")
_RESTRICTING = (*_BOUNDS, *_ARRAY, *_OBJECT, *_COUNTS, *_DEPENDENCIES, "pattern")


@dataclass(frozen=True)
class Layout:
    """How an object's members are written: in braces, or as a call's arguments."""

    notation: Notation
    # From the spellings of the key, and the cases of the value.
    member: Callable[[Language, list[Case]], Language]
    separator: Language


class Values:
    """Where a schema allows any depth, by recursion or by saying nothing, `depth` levels are."""

    def __init__(self, schema: Any, depth: int) -> None:
        self.document = Document(schema, depth)
        # Of each part that was compiled, for saying which one is too large.
        self.sizes: dict[str, int] = {}
        self._open_levels, self._nesting = depth, 0

    def root(self) -> list[Case]:
        return self.document.cases([self.document.root])

    def spell(self, cases: list[Case], notation: Notation, kinds: Set[str] = KINDS) -> Language:
        return choice(*(self._case(case, notation, kinds) for case in cases))

    def arguments(self, layout: Layout) -> Language:
        """The members of the root, which is an object."""
        cases = [case for case in self.root() if "object" in case.kinds]
        if len(cases) > 1 or any(case.values is not None for case in cases):
            raise BeyondAutomataError("has alternatives, which this model's calls can't spell", "#")
        for case in cases:
            with self._inside(case):
                return self._members(case, layout)
        return NOTHING

    def _case(self, case: Case, notation: Notation, only: Set[str]) -> Language:
        kinds = case.kinds & only
        with self._inside(case) as path:
            if (values := case.values) is None:
                language = self._of_kinds(case, kinds, notation)
            else:
                listed = choice(*(notation.value(v) for v in values if kind_of(v) in kinds))
                language = determinised(listed)
                if any(case.all(keyword) for keyword in _RESTRICTING):
                    language = both(language, self._of_kinds(case, kinds, notation))
            if language.size > MAX_STATES:
                raise too_many_states()
            self.sizes[path] = language.size
            return language

    @contextmanager
    def _inside(self, case: Case) -> Iterator[str]:
        """A value that no schema describes has the path "", so its errors get the parent's."""
        path = case.parts[0].path if case.parts else ""
        self._nesting += 1
        try:
            self.document.step(case.parts[0] if case.parts else self.document.root)
            if self._nesting > MAX_NESTING:
                raise TooLargeError(f"is nested more than {MAX_NESTING} levels deep")
            yield path
        except SchemaError as error:
            error.path = error.path or path
            raise
        finally:
            self._nesting -= 1

    def _of_kinds(self, case: Case, kinds: frozenset[str], notation: Notation) -> Language:
        options = [
            notation.value(value) for value in (True, False, None) if kind_of(value) in kinds
        ]
        if kinds & {"integer", "number"}:
            lower, upper = _bounds(case, "Minimum"), _bounds(case, "Maximum")
            divisors = map(decimal, case.all("multipleOf"))
            options.append(numerals(lower, upper, divisors, whole="number" not in kinds))
        if "string" in kinds:
            options.append(notation.string(_text(case, notation)))
        if "array" in kinds:
            options.append(sequence("[", self._items(case, notation), "]"))
        if "object" in kinds:

            def member(key: Language, cases: list[Case]) -> Language:
                return sequence(notation.key(key), self.nested(cases, notation))

            inside = self._members(case, Layout(notation, member, COMMA))
            options.append(sequence("{", SPACE, inside, SPACE, "}"))
        return choice(*options)

    def nested(self, cases: list[Case], notation: Notation, kinds: Set[str] = KINDS) -> Language:
        """One that is left open takes up a level, and the last level has no lists or objects."""
        if not any(_is_open(case) for case in cases):
            return self.spell(cases, notation, kinds)
        self._open_levels -= 1
        try:
            if self._open_levels > 0:
                return self.spell(cases, notation, kinds)
            self.document.was_cut = True
            return self.spell(cases, notation, kinds - {"array", "object"})
        finally:
            self._open_levels += 1

    def _items(self, case: Case, notation: Notation) -> Language:
        least, most = case.counts("Items")
        if case.all("contains") or (any(case.all("uniqueItems")) and (most is None or most > 1)):
            raise BeyondAutomataError(
                f"uses '{'contains' if case.all('contains') else 'uniqueItems'}'"
            )

        def item(index: int) -> Language:
            parts = [found for part in case.parts if (found := _item_schema(part, index))]
            return self.nested(self.document.cases(parts), notation)

        lists = [each for each in case.all("prefixItems") + case.all("items") if type(each) is list]
        fixed = min(max(map(len, lists), default=0), MAX_STATES if most is None else max(most, 0))
        if fixed > MAX_PREFIX_ITEMS:
            raise TooLargeError(f"has more than {MAX_PREFIX_ITEMS} 'prefixItems'")
        more = None if most is None else most - fixed
        rest = NOTHING if more == 0 else repeat(item(fixed), max(1, least - fixed), more, COMMA)
        for index in reversed(range(fixed)):
            later = sequence(COMMA, rest)
            rest = sequence(item(index), later if index + 1 < least else optional(later))
            # Or the expression would be nested as deep as the list is long.
            rest = rest if index % 8 else determinised(rest)
        if most is not None and most < least:
            return NOTHING
        return rest if least else optional(rest)

    def _members(self, case: Case, layout: Layout) -> Language:
        for keyword in _DEPENDENCIES:
            if any(case.all(keyword)):
                raise BeyondAutomataError(f"uses '{keyword}'")
        notation, required = layout.notation, case.required
        names = [*dict.fromkeys([*(n for each in case.all("properties") for n in each), *required])]
        patterns = case.patterned
        if patterns and (names or len(patterns) > 1 or len(case.all("additionalProperties")) > 1):
            raise BeyondAutomataError("uses 'patternProperties' beside other properties")
        if notation.is_delimited:
            names.sort(key=str.lower)
        keys = self._keys(case, notation)

        def named(name: str) -> Language:
            others = [
                part.child("additionalProperties")
                for part in case.parts
                if "additionalProperties" in part.schema
                and name not in part.schema.get("properties", ())
            ]
            key = notation.text(name) if keys is None else both(notation.text(name), keys)
            return layout.member(key, self.document.cases(case.declared(name) + others))

        items = [(named(name), name in required) for name in names]
        # A model is not led to invent properties unless the schema invites them.
        unnamed, extra = patterns or case.having("additionalProperties"), NOTHING
        if unnamed or not case.all("properties"):
            free = repeat(notation.characters(ANY)) if keys is None else keys
            for pattern in (p for each in case.all("patternProperties") for p in each):
                free = both(free, matching(pattern, notation.characters))
            if cases := self.document.cases(unnamed):
                extra = layout.member(without(free, choice(*map(notation.text, names))), cases)
        return _counted(case, items, extra, layout.separator)

    def _keys(self, case: Case, notation: Notation) -> Language | None:
        if not (parts := case.having("propertyNames")):
            return None
        options = []
        for each in self.document.cases(parts):
            if "string" in each.kinds:
                text = _text(each, notation) or repeat(notation.characters(ANY))
                if (values := each.values) is not None:
                    listed = (notation.text(value) for value in values if isinstance(value, str))
                    text = both(text, choice(*listed))
                options.append(text)
        return determinised(choice(*options))


def _counted(
    case: Case, items: list[tuple[Language, bool]], extra: Language, separator: Language
) -> Language:
    least, most = case.counts("Properties")
    required = sum(is_required for _, is_required in items)
    # Keys that the model chooses may repeat, and then count once.
    if least > max(required, 1):
        raise BeyondAutomataError("has a 'minProperties' beyond its required properties")
    if most is not None and most < len(items):
        raise BeyondAutomataError("has a 'maxProperties' below its number of properties")
    extras = repeat(extra, 1, None if most is None else most - len(items), separator)
    language = members([*items, (extras, False)], separator)
    return without(language, EMPTY) if least > required else language


def _is_open(case: Case) -> bool:
    describing = ("type", "enum", "const", "properties", "items", "prefixItems")
    return not any(case.all(keyword) for keyword in describing)


def _text(case: Case, notation: Notation) -> Language | None:
    """None for any."""
    formats = [
        string_formats.PATTERNS[f] for f in case.all("format") if f in string_formats.PATTERNS
    ]
    limits = [matching(pattern, notation.characters) for pattern in case.all("pattern") + formats]
    if (lengths := case.counts("Length")) != (0, None):
        limits.append(repeat(notation.characters(ANY), *lengths))
    text = limits.pop() if limits else None
    for limit in limits:
        text = both(text or NOTHING, limit)
    return text


def _bounds(case: Case, end: str) -> Iterator[Bound]:
    for part in case.parts:
        inclusive, exclusive = part.schema.get(end.lower()), part.schema.get("exclusive" + end)
        if inclusive is not None:
            # Draft 4 and OpenAPI 3.0 make it a flag.
            yield decimal(inclusive), exclusive is True
        if exclusive is not None and not isinstance(exclusive, bool):
            yield decimal(exclusive), True


def _item_schema(part: Part, index: int) -> Part | None:
    is_old = isinstance(part.schema.get("items"), list)
    first, rest = ("items", "additionalItems") if is_old else ("prefixItems", "items")
    if index < len(part.schema.get(first, ())):
        return part.child(first, index)
    return part.child(rest) if rest in part.schema else None
