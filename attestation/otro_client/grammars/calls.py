"""The spellings of a tool's calls in a model's own format."""

import re
from functools import partial

from otro_client.grammars.languages import (
    ANY_BYTES,
    EMPTY,
    Language,
    Literal,
    choice,
    literal,
    optional,
    sequence,
)
from otro_client.grammars.machines import both, without
from otro_client.grammars.notation import COMMA, JSON, Notation, lacking
from otro_client.grammars.schemas import KINDS, Case
from otro_client.grammars.terminals import terminal
from otro_client.grammars.values import Layout, Values
from otro_client.replies.controls import Controls
from otro_client.replies.formats import ID, KEY, NAME, CallFormat, Tags

_PYTHON = Notation(constants=("True", "False", "None"))
# A raw string that begins or looks like this would be read as a value of that kind.
_MISTAKABLE = {
    "null": "(?i:null|none)",
    "boolean": "(?i:true|false)",
    "integer": "-?[0-9][0-9.eE+-]*",
    "number": "-?[0-9][0-9.eE+-]*",
    "array": r"[\[(][\s\S]*",
    "object": r"\{[\s\S]*",
}


def spelled(text: str, controls: Controls, blanks: dict[str, Language] | None = None) -> Language:
    """Of a format's text, in which line breaks are optional."""
    filled = {"\n": optional(literal("\n")), **(blanks or {})}
    pieces = re.split(f"([\n{NAME}{KEY}{ID}])", text)
    return sequence(*(filled.get(piece) or Literal(controls.symbols(piece)) for piece in pieces))


def call(names: list[str], values: Values, calls: CallFormat, controls: Controls) -> Language:
    name = choice(*map(JSON.text if calls.wrapper else literal, names))
    call_id = terminal("[0-9A-Za-z]{9}" if calls.ids == "nine" else "[0-9]{1,4}")
    heads = calls.heads if calls.wrapper else calls.heads[:1]
    head = choice(*(spelled(each, controls, {NAME: name, ID: call_id}) for each in heads))
    return sequence(head, _arguments(values, calls, controls), spelled(calls.tail, controls))


def _arguments(values: Values, calls: CallFormat, controls: Controls) -> Language:
    if isinstance(tags := calls.arguments, Tags):
        ends = [tags.closing.strip(), *([tags.opening.partition(KEY)[0]] * tags.may_run_on)]
        raw = Notation(raw_until=tuple(map(controls.symbols, ends)))
        return values.arguments(Layout(raw, partial(_tagged, values, tags, raw, controls), EMPTY))
    if calls.arguments == "python":

        def keyword(key: Language, cases: list[Case]) -> Language:
            return sequence(
                both(key, terminal("[0-9A-Za-z_$.-]+")), "=", values.nested(cases, _PYTHON)
            )

        return values.arguments(Layout(_PYTHON, keyword, COMMA))
    delimited = Notation(raw_until=(controls.symbols(calls.delimiter),), is_delimited=True)
    return values.spell(values.root(), delimited if calls.delimiter else JSON, {"object"})


def _tagged(
    values: Values, tags: Tags, raw: Notation, controls: Controls, key: Language, cases: list[Case]
) -> Language:
    key = both(key, terminal(r"""[^\s<>"](?:[^\n<>"]*[^\s<>"])?"""))
    string = values.spell(cases, raw, {"string"})
    others = lacking(values.nested(cases, JSON, KINDS - {"string"}), raw.raw_until)
    if not tags.typed_opening:
        kinds = frozenset().union(*(case.kinds for case in cases))
        if mistakable := "|".join(sorted(_MISTAKABLE[kind] for kind in kinds - {"string"})):
            string = without(string, terminal(rf"[\s\x1c-\x1f]*(?:{mistakable})[\s\x1c-\x1f]*"))
    # The reader takes one line break off each end, so these are not optional.
    margin = literal("\n" * tags.opening.endswith("\n"))
    if tags.may_run_on and not margin.symbols:
        edges = choice(sequence("\n", ANY_BYTES), sequence(ANY_BYTES, "\n"))
        string = choice(without(string, edges), sequence("\n", string, "\n"))
    options = [
        sequence(spelled(opening.rstrip("\n"), controls, {KEY: key}), margin, value, margin)
        for opening, value in ((tags.opening, string), (tags.typed_opening or tags.opening, others))
    ]
    return sequence(choice(*options), spelled(tags.closing.lstrip("\n"), controls))
